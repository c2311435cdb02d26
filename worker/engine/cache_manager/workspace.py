"""The memory that a pass takes while it runs: how wide a pass may be, and making room for it.

Workspace is not counted in the ledger. It is the memory left free, and one pass uses it at a time.
"""

from ...plan.budget import least_workspace
from ...plan.footprint import Footprint, capacity_for
from ...plan.ops import Plan
from .batches import Batch, Batches
from .ledger import Ledger, Tier

_MARGIN = 1.15  # over a measured peak, which varies with how far the host runs ahead of the device
_DECAY = 0.9  # the correction's exponent at each chunk, so that one outlier fades within a long prompt


class Workspace:
    def __init__(self, footprint: Footprint, ledger: Ledger, batches: Batches) -> None:
        self._footprint, self._ledger, self._batches = footprint, ledger, batches
        self._correction = 1.0
        self._narrowed = False  # the last chunk was made narrower for lack of memory

    def chunk_bytes(self, rows: int, width: int, end: int) -> int:
        return int(self._correction * self._footprint.pass_bytes(rows, width, end))

    def for_prompt(self, length: int, width: int) -> int:
        """What a prompt needs beside its row, to be prefilled in chunks of this width."""
        least = least_workspace(self._footprint, 1, capacity_for(length))
        return max(least, self.chunk_bytes(1, min(length, width), length))

    def reserve_chunk(self, plan: Plan, rows: int, widths: tuple[int, ...], context: int) -> int:
        """Make room for the first of these widths that fits, and return it.

        Pinned prefixes are evicted for a chunk only where no batch could go on otherwise.
        """
        ledger = self._ledger
        room = max(ledger.room - ledger.pinned, min(ledger.room, self._batches.least_workspace))
        width = next((each for each in widths if self.chunk_bytes(rows, each, context + each) <= room), 1)
        ledger.make_room(plan, self.chunk_bytes(rows, width, context + width), Tier.PINNED)
        self._narrowed = width < widths[0]
        return width

    def shared_chunk_fits(self, rows: int, width: int, end: int) -> bool:
        """Half of the room is left for the padded rows that sharing a pass needs."""
        return self.chunk_bytes(rows, width, end) <= self._ledger.room / 2

    def widest_step(self, batch: Batch, wanted: int) -> int:
        """How many tokens a row may have in a decoding pass, with no pinned prefix evicted for it."""
        available = self._ledger.room - self._ledger.pinned
        while wanted > 1 and self._step_bytes(batch, wanted) > available:
            wanted = wanted * 2 // 3
        return wanted

    def reserve_step(self, plan: Plan, batch: Batch, width: int) -> None:
        self._ledger.make_room(plan, self._step_bytes(batch, width), Tier.PINNED)

    def reserve_overlap(self, plan: Plan, batch: Batch) -> bool:
        """Make room for two plain steps at once, if that costs only clean entries."""
        return self._ledger.make_room(plan, 2 * self._step_bytes(batch, 1))

    def _step_bytes(self, batch: Batch, width: int) -> int:
        pass_bytes = self._footprint.pass_bytes
        return sum(pass_bytes(len(rows), width, capacity, width > 1) for rows, _, capacity in batch.groups)

    def record(self, rows: int, width: int, end: int, nbytes: int | None) -> None:
        """The estimate comes from small probes at load. A real chunk that took more raises it.

        Narrow chunks are not measured, so a short prompt leaves it as it is. A chunk that was made narrow
        lets it fall, or one outlier would keep all chunks too narrow to measure.
        """
        if nbytes is None and not self._narrowed:
            return
        ratio = _MARGIN * (nbytes or 0) / self._footprint.pass_bytes(rows, width, end)
        self._correction = max(1.0, ratio, self._correction**_DECAY)
