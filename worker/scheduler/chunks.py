"""Which prompts the next prefill pass reads, and how much of them.

A chunk lasts about as long as it is given. It is longer only where a pass's fixed cost would otherwise be
much of it, and shorter only where memory demands. Prompts that end within a pass share it, as a rectangle
padded on the right, wherever the padding costs less than another pass would.
"""

from ..plan.spec import ModelSpec
from .batches import Batch, Batches
from .budget import MIN_CHUNK
from .costs import CostModel, Shape
from .images import Images
from .ledger import Ledger, Tier
from .sequence import Sequence
from .workspace import WorkspaceModel

# Matrix kernels work in tiles of 32 or 64 rows, so other widths would pay for padding.
_WIDTHS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 4097, 64))
_EFFICIENT = 2048  # tokens; a chunk is never made larger than this to save on fixed costs
_TAIL = 1.1  # a chunk stretches this far rather than leave a short tail, which would cost a whole pass
_WHOLE_PROMPT = 1.5  # and this far to read a prompt at once, as one longer pause beats two
# The share of a chunk's time that may be fixed cost:
_OVERHEAD_BESIDE_STREAMS, _OVERHEAD_ALONE = 0.3, 0.02
# New requests, cancels and the watchdog all wait for a chunk's end, so more is borne as it gets this long.
_LONGEST_SECONDS, _OVERHEAD_WHEN_LONGEST = 15, 0.5
_BEYOND_MEASURED = 1.35
_OLDEST_TURN = 4  # every so many chunks go to the oldest prompt, so short ones cannot starve it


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
        self._turns = self._last_tokens = 0
        self._best_speed = 0.0  # of any chunk, in tokens per second

    def _wanted(self, sequence: Sequence) -> int:
        """The tokens up to where the sequence's prefill must next stop."""
        start, end = sequence.num_computed, len(sequence.tokens)
        if not self._spec.can_select and end - start > 1:
            end -= 1  # logits after every token of a chunk would cost more than one more pass
        if self._spec.footprint.needs_snapshots:
            end = min([end, *(length for length in sequence.checkpoints if length > start)])
        return min(end, self._images.stop(sequence)) - start

    def next_batch(self, prefilling: list[Batch]) -> Batch:
        """The one nearest to a first token, and now and then the oldest."""
        self._turns += 1
        able = filter(self._images.can_run, prefilling)
        if self._turns % _OLDEST_TURN:
            return min(able, key=lambda each: max(s.shortest_wait for s in each.sequences))
        return min(able, key=lambda each: min(s.request.arrival for s in each.sequences))

    def plan(
        self, batch: Batch, prefilling: list[Batch], seconds: float, beside_streams: bool
    ) -> tuple[Batch, list[int]]:
        """The pass's batch, which others may have joined, and each row's tokens. Room is made for it."""
        shape = self._shape(batch)
        unstarted = all(each.num_computed <= each.usage.cached_tokens for each in batch.sequences)
        stretch = _WHOLE_PROMPT if unstarted and beside_streams else _TAIL
        overhead = _OVERHEAD_BESIDE_STREAMS if beside_streams else _OVERHEAD_ALONE
        width = self._by_time(shape, seconds, overhead, stretch)
        if beside_streams:
            width = min(width, self._proven(shape, seconds))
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

    def observe(self, tokens: int, seconds: float) -> None:
        self._last_tokens, self._best_speed = tokens, max(self._best_speed, tokens / max(seconds, 1e-6))

    def _proven(self, whole: Shape, seconds: float) -> int:
        """The widest chunk that stays near what was measured. A wrong estimate must not stall the streams."""
        tokens = _BEYOND_MEASURED * max(seconds * self._best_speed, self._last_tokens)
        if whole.rows * whole.width <= max(tokens, _TAIL * MIN_CHUNK):
            return whole.width
        return max((w for w in _WIDTHS if whole.rows * w <= tokens or w <= MIN_CHUNK), default=MIN_CHUNK)

    def _shape(self, batch: Batch) -> Shape:
        return Shape(len(batch.sequences), max(map(self._wanted, batch.sequences)), batch.context)

    def _by_time(self, whole: Shape, seconds: float, overhead: float, stretch: float) -> int:
        """The widest chunk that fits the time, widened until at most `overhead` of it is fixed cost."""

        def cost(width: int) -> float:
            return self._costs.seconds(whole._replace(width=width))

        def wasteful(width: int) -> bool:
            doubled = Shape(whole.rows, 2 * width, whole.context - width)  # it ends at the same token
            fixed_share = 2 - self._costs.seconds(doubled) / cost(width)
            return fixed_share > max(overhead, _OVERHEAD_WHEN_LONGEST * (cost(width) / _LONGEST_SECONDS) ** 3)

        widths = [
            w for w in _WIDTHS if MIN_CHUNK <= w < whole.width / _TAIL and whole.rows * w <= _WIDTHS[-1]
        ]
        if not widths or (
            whole.rows * whole.width <= _WIDTHS[-1] * _TAIL and cost(whole.width) <= seconds * stretch
        ):
            return whole.width
        fitting = next((width for width in reversed(widths) if cost(width) <= seconds), 0)
        efficient = (w for w in widths if w >= fitting and (whole.rows * w >= _EFFICIENT or not wasteful(w)))
        return next(efficient, whole.width)

    def _by_memory(self, rows: int, width: int, context: int) -> int:
        ledger = self._ledger
        available = max(ledger.room - ledger.pinned, min(ledger.room, self._batches.reserve))
        widths = (width, *(each for each in reversed(_WIDTHS) if each < width))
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
            wider = Shape(
                merged.rows + shape.rows, max(merged.width, shape.width), max(merged.context, shape.context)
            )
            cost, reach = self._costs.seconds(wider), wider.context + wider.width
            if cost > seconds * _TAIL or wider.rows * wider.width > _WIDTHS[-1]:
                break
            if self._workspace.chunk_bytes(wider.rows, wider.width, reach) > self._ledger.room / 2:
                break
            if self._costs.merge_saving(wider, merged, shape) > 0:
                parts.append(batch)
                merged, tokens = wider, tokens + shape.rows * shape.width
                best = max(best, (tokens / cost, len(parts), merged))
        return parts[: best[1]], best[2]


def _rest(batch: Batch) -> Shape:
    return Shape(len(batch.sequences), max(each.num_uncomputed for each in batch.sequences), batch.context)


def _outside_two_way(sequence: Sequence, count: int) -> int:
    """Tokens that attend to later ones must be read with those. The picture's reservation has the memory."""
    start = sequence.num_computed
    for span in sequence.spans_ahead[:1]:
        if span.layout.two_way and span.start < start + count < span.end:
            return (span.start if start < span.start else span.end) - start
    return count
