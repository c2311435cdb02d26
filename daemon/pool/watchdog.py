"""Tells a stuck worker from a slow one."""

from dataclasses import dataclass

_PATIENCE = 5  # how much longer a worker gets while it computes, or at least reports


@dataclass
class Watchdog:
    """Counts ticks rather than reading a clock, so a night of sleep is not taken for a hang."""

    heard: bool = False  # the worker sent something since the last tick
    advanced: bool = False  # it did some of its work, or had none
    _frozen_seconds: float = 0.0
    _stalled_seconds: float = 0.0

    def tick(self, seconds: float, computing: bool, timeout: float) -> str | None:
        """Why the worker counts as hung, if it does."""
        self._frozen_seconds = 0.0 if self.heard or computing else self._frozen_seconds + seconds
        self._stalled_seconds = 0.0 if self.advanced else self._stalled_seconds + seconds
        self.heard = self.advanced = False
        if self._frozen_seconds >= timeout:
            return f"it hung: no sign of life for {self._frozen_seconds:.0f} s"
        if self._stalled_seconds >= _PATIENCE * timeout:
            return f"it hung: no progress for {self._stalled_seconds:.0f} s"
        return None
