"""Plans prefill chunks: which prompts share the next one, and how many tokens of each it computes.

A chunk is as wide as its time allows, and narrower only where memory or a sequence's next stop demands.
Prompts that end within a pass share it, as a rectangle padded on the right, wherever the padding costs less
than another pass would.
"""

from ...plan.ops import Plan
from ...plan.spec import ModelSpec
from ..cache_manager import Batch, CacheManager
from ..sequence import Sequence
from .chunk_size import TAIL, WIDTHS, ChunkSizer
from .costs import CostModel, Shape
from .passes import ScheduledPass

_PREFETCH_WIDTHS = (512, 256, 128, 64, 32, 16, 8)
# A request that arrives during a prefetch waits for the end of its chunk. So that nobody notices, a chunk
# lasts as long as a few decoding steps, within these bounds in seconds.
# With four steps, a slow Mac got chunks of 8 tokens, which prefill half as fast as chunks of 32.
_PREFETCH_STEPS, _SHORTEST_PREFETCH, _LONGEST_PREFETCH = 8, 0.1, 0.5


class PrefillPlanner:
    def __init__(self, spec: ModelSpec, cache: CacheManager, costs: CostModel) -> None:
        self._spec, self._cache, self._costs = spec, cache, costs
        self._sizer = ChunkSizer(spec, costs)

    def chunk(
        self, plan: Plan, batch: Batch, prefilling: list[Batch], seconds: float, beside_streams: bool
    ) -> ScheduledPass:
        """The next chunk of this batch, which others that are prefilling may join."""
        shape, spec = self._shape(batch), self._spec
        unstarted = all(each.num_computed <= each.usage.cached_tokens for each in batch.sequences)
        width = self._sizer.width(shape, seconds, beside_streams, unstarted)
        texts = [each for each in prefilling if not each.sequences[0].remaining_images]
        if width == shape.width and batch in texts and spec.can_batch and spec.can_undo and spec.can_select:
            parts, merged = self._best_merge(batch, texts, seconds)
            if len(parts) > 1 and (joined := self._cache.regroup(plan, parts, merged.context + merged.width)):
                batch, width = joined, self._shape(joined).width
        width = min(width, batch.capacity - batch.context)
        widths = (width, *(each for each in reversed(WIDTHS) if each < width))
        width = self._cache.workspace.reserve_chunk(plan, len(batch.sequences), widths, batch.context)
        counts = [_keep_image_whole(each, min(width, self._to_next_stop(each))) for each in batch.sequences]
        return self._forward(plan, batch, counts)

    def prefetch_chunk(self, plan: Plan, batch: Batch) -> ScheduledPass | None:
        """None if the prefetch has no time or no memory to go on. It never computes its last token."""
        (sequence,) = batch.sequences
        for width in self.prefetch_widths(batch.context):
            if self._cache.reserve_prefetch(plan, sequence, count := min(width, sequence.num_uncomputed - 1)):
                return self._forward(plan, batch, [count])
        return None

    def prefetch_widths(self, context: int) -> list[int]:
        """The widths that would not hold up a request for too long, widest first."""

        def cost(width: int) -> float:
            return self._costs.seconds(Shape(1, width, context, prefill=True))

        seconds = min(max(_PREFETCH_STEPS * cost(1), _SHORTEST_PREFETCH), _LONGEST_PREFETCH)
        narrowest = [_PREFETCH_WIDTHS[-1]] if cost(_PREFETCH_WIDTHS[-1]) <= _LONGEST_PREFETCH else []
        return [width for width in _PREFETCH_WIDTHS if cost(width) <= seconds] or narrowest

    def _forward(self, plan: Plan, batch: Batch, counts: list[int]) -> ScheduledPass:
        shape = Shape(len(counts), max(counts), batch.context, prefill=True)
        return ScheduledPass(batch, shape, {}).forward(plan, counts, self._spec.cached_drafter)

    def _to_next_stop(self, sequence: Sequence) -> int:
        """The tokens up to where the sequence's prefill must next stop."""
        start, end = sequence.num_computed, len(sequence.tokens)
        if not self._spec.can_select and end - start > 1:
            end -= 1  # logits after every token of a chunk would cost more than one more pass
        if self._spec.footprint.needs_snapshots:
            end = min([end, *(length for length in sequence.save_points if length > start)])
        return min(end, self._cache.images.next_stop(sequence)) - start

    def _shape(self, batch: Batch) -> Shape:
        width = max(map(self._to_next_stop, batch.sequences))
        return Shape(len(batch.sequences), width, batch.context, prefill=True)

    def _best_merge(self, first: Batch, prefilling: list[Batch], seconds: float) -> tuple[list[Batch], Shape]:
        """The batches most like the first that, with it, prefill the most tokens per second.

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
            cost = self._costs.seconds(wider)
            if cost > seconds * TAIL or wider.rows * width > WIDTHS[-1]:
                break
            if not self._cache.workspace.shared_chunk_fits(wider.rows, width, context + width):
                break
            if self._costs.merge_saving(wider, merged, shape) > 0:
                parts.append(batch)
                merged, tokens = wider, tokens + shape.rows * shape.width
                best = max(best, (tokens / cost, len(parts), merged))
        return parts[: best[1]], best[2]


def _rest(batch: Batch) -> Shape:
    width = max(each.num_uncomputed for each in batch.sequences)
    return Shape(len(batch.sequences), width, batch.context, prefill=True)


def _keep_image_whole(sequence: Sequence, count: int) -> int:
    """Move a chunk's end out of an image whose tokens attend to later ones. The memory is reserved."""
    start = sequence.num_computed
    for span in sequence.remaining_images[:1]:
        if span.layout.two_way and span.start < start + count < span.end:
            return (span.start if start < span.start else span.end) - start
    return count
