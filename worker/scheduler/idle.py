"""Reads a prompt into the prefix cache while no request needs the device.

Always true:
- Its sequence counts as finished from the start. So it is in no count and no demand for memory, and the first
  step that it does not claim saves what it has read and frees it, as for any sequence that has ended.
- All the memory that it will take is found before it starts, at no cost to a prefix that is of more use.
"""

from collections.abc import Callable

from ..plan.budget import least_workspace
from ..plan.footprint import Footprint, capacity_for
from .batches import Batch, Batches
from .costs import CostModel
from .index import BLOCK, Match
from .ledger import Ledger
from .passes import ScheduledPass
from .prefixes import WORTH_SHARING, Prefixes
from .regression import Shape
from .sequence import Request
from .workspace import WorkspaceModel

_WIDTHS = (512, 256, 128, 64, 32, 16, 8)
# A request that arrives waits for the end of a chunk. That is a few decoding steps, within these seconds.
_STEPS, _SHORTEST, _LONGEST = 4, 0.1, 0.5


class IdleReader:
    def __init__(
        self,
        footprint: Footprint,
        ledger: Ledger,
        batches: Batches,
        costs: CostModel,
        workspace: WorkspaceModel,
        prefixes: Prefixes | None,
        fail: Callable[[Request, Exception], None],
    ) -> None:
        self._footprint, self._ledger, self._batches = footprint, ledger, batches
        self._costs, self._workspace, self._prefixes, self._fail = costs, workspace, prefixes, fail
        self._request: Request | None = None
        self._batch: Batch | None = None
        self._widest = self._reserved = 0  # its chunks' limit, and the bytes that it has yet to use

    @property
    def reading(self) -> bool:
        return self._request is not None

    def read(self, request: Request) -> None:
        """All of the prompt but its last token."""
        self._request, self._batch = request, None

    def stop(self) -> None:
        self._request = self._batch = None

    def next_chunk(self, idle: bool) -> ScheduledPass | None:
        if not self._request:
            return None
        if idle and (batch := self._batch or self._start(self._request)):
            (sequence,), ledger = batch.sequences, self._ledger
            width = min(self._width(sequence.num_computed), self._widest, sequence.num_uncomputed - 1)
            if width and ledger.used + self._reserved <= ledger.budget:  # its budget may have been lowered
                shape = Shape(1, width, batch.context, prefill=True)
                self._batch, chunk = batch, ScheduledPass(batch, shape, self._fail)
                ledger.plan += chunk.forward([width], {}, self._batches.cached_drafter)
                return chunk
        self.stop()
        return None

    def _width(self, context: int) -> int:
        """0 if even the narrowest chunk would hold up a request for too long."""

        def cost(width: int) -> float:
            return self._costs.seconds(Shape(1, width, context, prefill=True))

        seconds = min(max(_STEPS * cost(1), _SHORTEST), _LONGEST)
        narrowest = _WIDTHS[-1] if cost(_WIDTHS[-1]) <= _LONGEST else 0
        return next((width for width in _WIDTHS if cost(width) <= seconds), narrowest)

    def _start(self, request: Request) -> Batch | None:
        sequence, ledger = request.next_sequence(), self._ledger
        length = len(sequence.tokens) - 1
        match = ledger.index.match(sequence.blocks, length)
        self._widest = min(self._width(match.length), length - match.length)
        if not self._prefixes or not self._widest or length - match.length < WORTH_SHARING:
            return None
        # Reading the disk or encoding a picture would take memory and time that are not counted here.
        if request.images.ahead(match.length) or not all(entry.in_memory for entry in match.entries):
            return None
        self._reserved, make_room = self._needs(match, length), ledger.make_room_from_spare
        with ledger.pinning(match.entries):
            if not self._batches.unpark(sequence, match, self._reserved, make_room):
                if not make_room(self._footprint.row_bytes(capacity_for(length + 1)) + self._reserved):
                    return None
                self._batches.restore(sequence, match, move=False)
        sequence.finished = True
        request.running.append(request.waiting.popleft())
        self._prefixes.started_ahead(sequence, match)
        return self._batches.all[-1]

    def _needs(self, match: Match, length: int) -> int:
        """Beside the row: its workspace, and what it will add to the prefix cache."""
        footprint = self._footprint
        workspace = max(
            self._workspace.chunk_bytes(1, self._widest, length),
            least_workspace(footprint, 1, capacity_for(length + 1)),
        )
        starts = range(match.length // BLOCK * BLOCK, length, BLOCK)
        spans = sum(footprint.span_bytes(min(BLOCK, length - start)) for start in starts)
        return workspace + spans + (footprint.snapshot_bytes(length) if footprint.needs_snapshots else 0)
