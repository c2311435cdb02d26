"""Which prompts the next prefill pass reads, and how much of them.

A chunk lasts about as long as it is given. It is longer only where a pass's fixed cost would otherwise be
much of it, and shorter only where memory demands. Prompts that end within a pass share it, as a rectangle
padded on the right, wherever the padding costs less than another pass would.
"""

from ..plan.spec import ModelSpec
from .batches import Batch, Batches
from .chunk_size import TAIL, WIDTHS, ChunkSizer
from .costs import CostModel
from .images import Images
from .ledger import Ledger, Tier
from .regression import Shape
from .sequence import Sequence
from .workspace import WorkspaceModel


class ChunkPlanner:
    def __init__(
        self,
        spec: ModelSpec,
        ledger: Ledger,
        batches: Batches,
        costs: CostModel,
        workspace: WorkspaceModel,
        images: Images,
    ) -> None:
        self._spec, self._ledger, self._batches = spec, ledger, batches
        self._costs, self._workspace, self._images = costs, workspace, images
        self._sizer = ChunkSizer(spec, costs)

    def _wanted(self, sequence: Sequence) -> int:
        """The tokens up to where the sequence's prefill must next stop."""
        start, end = sequence.num_computed, len(sequence.tokens)
        if not self._spec.can_select and end - start > 1:
            end -= 1  # logits after every token of a chunk would cost more than one more pass
        if self._spec.footprint.needs_snapshots:
            end = min([end, *(length for length in sequence.checkpoints if length > start)])
        return min(end, self._images.stop(sequence)) - start

    def plan(
        self, batch: Batch, prefilling: list[Batch], seconds: float, beside_streams: bool
    ) -> tuple[Batch, list[int]]:
        """The pass's batch, which others may have joined, and each row's tokens. Room is made for it."""
        shape = self._shape(batch)
        unstarted = all(each.num_computed <= each.usage.cached_tokens for each in batch.sequences)
        width = self._sizer.width(shape, seconds, beside_streams, unstarted)
        spec = self._spec
        texts = [each for each in prefilling if not each.sequences[0].spans_ahead]
        if width == shape.width and batch in texts and spec.can_batch and spec.can_undo and spec.can_select:
            parts, merged = self._rectangle(batch, texts, seconds)
            if len(parts) > 1 and (joined := self._batches.merge(parts, merged.context + merged.width)):
                batch, width = joined, self._shape(joined).width
        rows, context = len(batch.sequences), batch.context
        width = self._by_memory(rows, min(width, batch.capacity - context), context)
        self._ledger.make_room(self._workspace.chunk_bytes(rows, width, context + width), Tier.PINNED)
        return batch, [_outside_two_way(each, min(width, self._wanted(each))) for each in batch.sequences]

    def _shape(self, batch: Batch) -> Shape:
        width = max(map(self._wanted, batch.sequences))
        return Shape(len(batch.sequences), width, batch.context, prefill=True)

    def _by_memory(self, rows: int, width: int, context: int) -> int:
        ledger = self._ledger
        available = max(ledger.room - ledger.pinned, min(ledger.room, self._batches.reserve))
        widths = (width, *(each for each in reversed(WIDTHS) if each < width))
        return next((w for w in widths if self._workspace.chunk_bytes(rows, w, context + w) <= available), 1)

    def _rectangle(self, first: Batch, prefilling: list[Batch], seconds: float) -> tuple[list[Batch], Shape]:
        """The batches most like the first that, with it, read the most tokens per second.

        Batches never split, so each is judged by the whole rest of its prompts, not by its next stop.
        """
        merged = own = _rest(first)
        others = [(_rest(batch), batch) for batch in prefilling if batch is not first]
        others.sort(key=lambda pair: (abs(pair[0].width - own.width), abs(pair[0].context - own.context)))
        parts, tokens = [first], own.rows * own.width
        best = (tokens / self._costs.seconds(own), 1, own)
        for shape, batch in others:
            width, context = max(merged.width, shape.width), max(merged.context, shape.context)
            wider = Shape(merged.rows + shape.rows, width, context, prefill=True)
            cost, reach = self._costs.seconds(wider), wider.context + wider.width
            if cost > seconds * TAIL or wider.rows * wider.width > WIDTHS[-1]:
                break
            if self._workspace.chunk_bytes(wider.rows, wider.width, reach) > self._ledger.room / 2:
                break
            if self._costs.merge_saving(wider, merged, shape) > 0:
                parts.append(batch)
                merged, tokens = wider, tokens + shape.rows * shape.width
                best = max(best, (tokens / cost, len(parts), merged))
        return parts[: best[1]], best[2]


def _rest(batch: Batch) -> Shape:
    width = max(each.num_uncomputed for each in batch.sequences)
    return Shape(len(batch.sequences), width, batch.context, prefill=True)


def _outside_two_way(sequence: Sequence, count: int) -> int:
    """Tokens that attend to later ones must be read with those. The picture's reservation has the memory."""
    start = sequence.num_computed
    for span in sequence.spans_ahead[:1]:
        if span.layout.two_way and span.start < start + count < span.end:
            return (span.start if start < span.start else span.end) - start
    return count
