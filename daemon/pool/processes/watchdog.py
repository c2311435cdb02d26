"""Tells a stuck worker from a slow one."""

from dataclasses import dataclass

import psutil

from ....protocol.events import Update

_PATIENCE = 5  # how much longer a worker gets while it computes, or at least reports


@dataclass
class ActivityProbe:
    """The signs of life of a process that sends nothing."""

    pid: int
    _cpu_seconds: float = 0.0
    _memory: int = 0

    def active(self) -> bool:
        """Whether it has computed or taken in memory since the last call, or waits for a processor.

        Any amount counts: on a crowded machine, a healthy worker may get next to none.
        """
        before = self._cpu_seconds, self._memory
        try:
            process = psutil.Process(self.pid)
            self._cpu_seconds, self._memory = sum(process.cpu_times()[:2]), process.memory_info().rss
            # macOS calls a sleeping process "running" too, but counts its time finely enough.
            runnable = psutil.LINUX and process.status() == psutil.STATUS_RUNNING
        except psutil.Error:
            return False
        return runnable or self._cpu_seconds > before[0] or self._memory > before[1]


@dataclass
class Watchdog:
    """Counts ticks rather than reading a clock, so a night of sleep is not taken for a hang."""

    loading: bool = False
    heard: bool = False  # the worker sent something since the last tick
    advanced: bool = False  # it did some of its work, or had none
    _frozen_seconds: float = 0.0
    _stalled_seconds: float = 0.0
    _computed_tokens: int = 0

    def observe(self, update: Update, idle: bool) -> None:
        """Any computed token is progress, though no client sees it. Waiting for memory is no hang either."""
        self.advanced |= idle or bool(update.events)
        if stats := update.stats:
            self.advanced |= stats.computed_tokens > self._computed_tokens
            self.advanced |= stats.memory_needed > stats.memory_budget
            self._computed_tokens = stats.computed_tokens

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
