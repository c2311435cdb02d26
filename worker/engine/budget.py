"""How a worker's memory budget is divided.

weights + workspace + room = budget. Live rows and cached prefixes share the room, and rows come
first. The workspace holds a prefill chunk or a pass with drafts, and MLX's spare buffers.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from ..cache.footprint import Footprint, capacity_for
from ..cache.index import BLOCK, ENTRY_OVERHEAD

_WORKSPACE_SHARE = 0.2
_LARGEST_WORKSPACE = 4 << 30
_SHORTEST_CONTEXT = 64
_SNAPSHOTS = 2  # the one that a turn resumed at, and the one that it leaves for the next


@dataclass(frozen=True)
class Budget:
    total: int
    footprint: Footprint

    @property
    def _workspace(self) -> int:
        return min(
            int(_WORKSPACE_SHARE * max(0, self.total - self.footprint.weight_bytes)), _LARGEST_WORKSPACE
        )

    @property
    def spare_buffers(self) -> int:
        return self._workspace // 4

    @property
    def pass_bytes(self) -> int:
        return self._workspace // 2  # the last quarter is the margin for error in the estimates

    @property
    def room(self) -> int:
        return self.total - self.footprint.weight_bytes - self._workspace

    def context(self, own: int) -> int:
        """The longest row that fits, up to the model's own limit."""
        return bisect_right(range(1, own + 1), self.room, key=self._turn_bytes)

    def total_for(self, room: int) -> int:
        """The least budget that leaves this much room."""
        totals = range(self.footprint.weight_bytes + 2 * room + 1)
        return bisect_left(totals, room, key=lambda total: Budget(total, self.footprint).room)

    def total_for_context(self, length: int = _SHORTEST_CONTEXT) -> int:
        return self.total_for(self._turn_bytes(length))

    def _turn_bytes(self, length: int) -> int:
        """A row, and what the prefix cache needs beside it so that the next turn hits."""
        capacity = capacity_for(length)
        beside = _SNAPSHOTS * self.footprint.snapshot_bytes(length)
        return self.footprint.row_bytes(capacity) + beside + (capacity // BLOCK + _SNAPSHOTS) * ENTRY_OVERHEAD

    def check_usable(self) -> None:
        if self.context(_SHORTEST_CONTEXT) < _SHORTEST_CONTEXT:
            weights = self.footprint.weight_bytes
            least = self.total_for_context()
            raise ValueError(
                f"the memory budget of {self.total / 1e6:,.1f} MB is too small: the weights take "
                f"{weights / 1e6:,.1f} MB, and with one short request the model needs {least / 1e6:,.1f} MB"
            )
