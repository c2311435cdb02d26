"""The account of a worker's memory. Nothing is allocated for a row or a prefix before it is granted here."""

import time
from collections.abc import Callable, Iterable

import mlx.core as mx
import psutil

from .. import device
from ..cache.prefix import Loss, PrefixCache
from .budget import Budget
from .group import Group

_POLL_SECONDS = 0.5
_LEFT_TO_THE_SYSTEM = 0.04  # of its memory


def _system_headroom() -> int:
    system = psutil.virtual_memory()
    return system.available - int(_LEFT_TO_THE_SYSTEM * system.total)


class Memory:
    def __init__(
        self, budget: Budget, wire: bool, prefixes: PrefixCache, groups: Callable[[], Iterable[Group]]
    ) -> None:
        self.system_headroom = _system_headroom
        self._wire = wire
        self._prefixes = prefixes
        self._groups = groups
        self._poll_at = 0.0
        self.set_budget(budget)

    def set_budget(self, budget: Budget) -> None:
        self.budget = budget
        self.room = budget.room  # less while other programs need the memory
        self._poll_at = 0.0
        device.set_limits(budget.total, budget.spare_buffers, self._wire)

    def watch_system(self) -> None:
        if time.monotonic() < self._poll_at:
            return
        self._poll_at = time.monotonic() + _POLL_SECONDS
        headroom = self.system_headroom()
        if headroom < 0:
            mx.clear_cache()
        self.room = min(self.budget.room, max(0, self.live_bytes + self._prefixes.nbytes + headroom))

    def group_bytes(self, rows: int, capacity: int) -> int:
        return rows * self.budget.footprint.row_bytes(capacity)

    @property
    def live_bytes(self) -> int:
        return sum(self.group_bytes(len(group.rows), group.batch.capacity) for group in self._groups())

    @property
    def workspace(self) -> int:
        """What the next pass may take."""
        return self.budget.pass_bytes + max(0, self.room - self.live_bytes - self._prefixes.nbytes) // 2

    def grant(self, nbytes: int, most: Loss = Loss.NONE, alone: bool = False) -> bool:
        """Make room by evicting prefixes. A row that is `alone` runs even while other programs press."""
        left = (self.budget.room if alone else self.room) - self.live_bytes - nbytes
        return (left >= 0 or most is Loss.HELD) and self._prefixes.shrink_to(max(0, left), most) and left >= 0
