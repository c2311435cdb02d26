"""Keys and values for rows of different lengths. Rows are padded on the right, so undoing is subtraction."""

import copy
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, Self

import mlx.core as mx
import numpy as np

from ...plan.footprint import WINDOW_SLACK
from .layer import Arrays, BidirectionalMask, LayerCache, Pass, Source, copied


@lru_cache(256)
def _grid(rows: int, heads: int) -> list[mx.array]:
    return [mx.array(each, mx.int32) for each in np.ogrid[:rows, :heads, :1][:2]]


class _Slots:
    """The slots that a pass writes and reads, given how many each row has filled."""

    def __init__(self, filled: Sequence[int], width: int, window: int | None) -> None:
        self.filled, self.width = filled, width
        self.same_length = min(filled) == max(filled)
        self.start = max(0, min(filled) - window + 1) if window else 0
        self.end = max(filled) + width
        self.causal_masks: list[tuple[mx.array, int | None]] = []  # those made so far, with their windows

    @cached_property
    def written(self) -> mx.array:
        """`[rows, 1, width]`"""
        return mx.array([[list(range(filled, filled + self.width))] for filled in self.filled])

    def write(self, buffer: mx.array, new: mx.array) -> mx.array:
        rows, heads = new.shape[:2]
        if self.same_length:
            buffer[:rows, :, self.end - self.width : self.end] = new
        else:
            buffer[*_grid(rows, heads), self.written] = new
        return buffer

    def mask(
        self, window: int | None, as_array: bool, bidirectional: BidirectionalMask | None
    ) -> mx.array | str | None:
        later = bidirectional.tokens if bidirectional and (window or not bidirectional.only_windows) else None
        if later is None and self.same_length and (not window or self.end - self.start <= window):
            if self.width == 1:
                return None
            if not as_array:
                return "causal"
        queries = (self.written[0, 0] if self.same_length else self.written)[..., None]
        keys = mx.arange(self.start, self.end)
        visible = keys <= (queries if later is None else queries + later)
        mask = visible & (keys > queries - window) if window else visible
        if later is None:
            self.causal_masks.append((mask, window))
        return mask


def _buffer(index: int) -> property:
    def replace(layer: "FullAttention", buffer: mx.array) -> None:
        layer.arrays()[index] = buffer

    return property(lambda layer: layer.arrays()[index], replace)


class FullAttention(LayerCache):
    """Buffers are `[rows, heads, capacity, width]`, perhaps with spare rows. Token `i` lies in slot `i`."""

    window: int | None = None
    dequantized_bytes = 0  # for each token, of the copy that a chunk makes of a quantized layer

    def __init__(self, like: Arrays) -> None:
        self._buffers = [mx.zeros((1, part.shape[1], 0, part.shape[3]), part.dtype) for part in like]
        self._step = Pass([0], 0)
        self._advanced = False
        self._moving: dict[int, Arrays] = {}  # rows on their way to another row of the same buffers

    @property
    def token_bytes(self) -> int:
        return sum(part.shape[1] * part.shape[3] * part.itemsize for part in self._buffers)

    @property
    def key_width(self) -> int:
        return self._buffers[0].shape[3]

    # What mlx-lm's models call.

    @property
    def offset(self) -> int | mx.array:
        return self._step.offset + self._step.width if self._advanced else self._step.offset

    def make_mask(
        self, width: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        if self.window and window_size and window_size > self.window:
            # What a token sees would then depend on where passes end.
            raise ValueError(f"its mask spans {window_size} tokens, and its cache only {self.window}")
        return self._slots().mask(window_size or self.window, return_array, self._step.bidirectional)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self._append([keys, values])
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        keys, values = self._visible()
        return keys, values

    # Models with a sparse-attention indexer reassign these, to tie its cache into the graph.
    keys = _buffer(0)
    values = _buffer(1)

    def _append(self, parts: Arrays) -> None:
        self._step.begin_layer(parts)
        slots = self._slots()
        self._buffers = [slots.write(*pair) for pair in zip(self._buffers, parts, strict=True)]
        self._advanced = True

    def _visible(self) -> Arrays:
        slots = self._slots()
        return [buffer[: len(slots.filled), :, slots.start : slots.end] for buffer in self._buffers]

    def _slots(self) -> _Slots:
        step = self._step
        if self.window not in step.slots:
            step.slots[self.window] = _Slots(self._filled(step.lengths), step.width, self.window)
        return step.slots[self.window]

    def _filled(self, lengths: Sequence[int]) -> Sequence[int]:
        return lengths

    # What the engine calls.

    @property
    def num_keys(self) -> int:
        """How many each row has in the open pass, padding included."""
        slots = self._slots()
        return slots.end - slots.start

    def causal(self, mask: Any) -> tuple[list[int], int | None] | None:
        """Each row's number of keys and any window, if a model has passed on this mask as it was made."""
        slots = self._slots()
        for own, window in slots.causal_masks:
            if mask is own:
                return [filled + slots.width - slots.start for filled in slots.filled], window
        return None

    def blank(self) -> Self:
        layer = copy.copy(self)
        FullAttention.__init__(layer, self._buffers)
        return layer

    def arrays(self) -> Arrays:
        return self._buffers

    def open(self, step: Pass) -> Self:
        self._step, self._advanced = step, False
        return self

    def _fits(self, slots: int, capacity: int) -> bool:
        return (slots, capacity) == (self._buffers[0].shape[0], self._buffers[0].shape[2])

    def copy_moving_rows(self, sources: Sequence[Source], slots: int, capacity: int) -> Arrays:
        # MLX updates a buffer in place only if nothing else in the graph still reads it.
        self._moving = {
            source.row: self.span(source.row, 0, source.length)
            for row, source in enumerate(sources)
            if source.layer is self and source.row != row and self._fits(slots, capacity)
        }
        return [part for parts in self._moving.values() for part in parts]

    def take(self, sources: Sequence[Source], slots: int, capacity: int) -> None:
        in_place, moving, self._moving = self._fits(slots, capacity), self._moving, {}
        rows = {}
        for row, (layer, old_row, length) in enumerate(sources):
            if layer is not self or not in_place:
                rows[row] = layer._row(old_row, slice(0, length))
            elif old_row != row:
                rows[row] = moving[old_row]
        if in_place:
            for row, buffer in product(rows, self._buffers):
                buffer[row] = 0  # the last owner may have overflowed, and no mask hides a NaN
        self._fill(self._buffers if in_place else self._zeros(slots, capacity), rows)

    def _row(self, row: int, slots: slice) -> Arrays:
        return [buffer[row : row + 1, :, slots] for buffer in self._buffers]

    def _zeros(self, rows: int, capacity: int) -> Arrays:
        return [
            mx.zeros((rows, like.shape[1], capacity, like.shape[3]), like.dtype) for like in self._buffers
        ]

    def _fill(self, buffers: Arrays, rows: dict[int, Arrays]) -> None:
        for row, parts in rows.items():
            for buffer, part in zip(buffers, parts, strict=True):
                buffer[row : row + 1, :, : part.shape[2]] = part
        self._buffers = buffers

    def span(self, row: int, start: int, end: int) -> Arrays:
        return [copied(part) for part in self._row(row, slice(start, end))]

    def restore(self, spans: list[Arrays], snapshot: Arrays, length: int, capacity: int) -> None:
        if len(spans) == 1 and spans[0][0].shape[2] == capacity:
            self._buffers = [mx.array(part) for part in spans[0]]  # they share memory until one is written
            return
        filled = []
        for index, like in enumerate(self._buffers):
            parts, room = [], length
            for span in spans:
                parts.append(span[index] if span[index].shape[2] <= room else span[index][:, :, :room])
                room -= parts[-1].shape[2]
            # Broadcast, so that the padding takes no memory of its own.
            shape = (1, like.shape[1], capacity - length, like.shape[3])
            filled.append(mx.concatenate([*parts, mx.broadcast_to(mx.array(0, like.dtype), shape)], axis=2))
        self._buffers = [mx.contiguous(buffer) for buffer in filled]


class QuantizedAttention(FullAttention):
    """mlx-lm's attention takes its quantized path when the cache has an attribute named `bits`."""

    def __init__(self, like: Arrays, bits: int) -> None:
        self.bits = bits
        self.group_size = 64 if all(part.shape[3] % 64 == 0 for part in like) else 32
        super().__init__(self._quantize(like))
        self.dequantized_bytes = sum(part.shape[1] * part.shape[3] * part.itemsize for part in like)

    @property
    def key_width(self) -> int:
        return super().key_width * 32 // self.bits

    def _quantize(self, parts: Arrays) -> Arrays:
        return [array for part in parts for array in mx.quantize(part, self.group_size, self.bits)]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self._append(self._quantize([keys, values]))
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        parts = self._visible()
        return tuple(parts[:3]), tuple(parts[3:])


class ChunkedAttention(FullAttention):
    """For Llama 4, which masks by chunk itself. Earlier chunks are kept, so that any prefix can resume."""

    start_position = 0

    def maybe_trim_front(self) -> None:
        return None


class SlidingAttention(FullAttention):
    """Like full attention, but when a buffer fills, each row drops what has left its window."""

    def __init__(self, like: Arrays, window: int) -> None:
        super().__init__(like)
        self.window = window
        self._memory = window - 1  # earlier tokens that a new one can see
        self._dropped = [0]

    def _filled(self, lengths: Sequence[int]) -> Sequence[int]:
        return [length - dropped for length, dropped in zip(lengths, self._dropped, strict=True)]

    def open(self, step: Pass) -> Self:
        if max(self._filled(step.lengths)) + step.width > self._buffers[0].shape[2]:
            self._compact(step.lengths, step.width)
        return super().open(step)

    def commit(self, keep: Sequence[int]) -> None:
        if self._step.width > WINDOW_SLACK:  # give back what a wide prefill chunk borrowed
            self._compact([length + kept for length, kept in zip(self._step.lengths, keep, strict=True)], 0)

    def _compact(self, lengths: Sequence[int], width: int) -> None:
        self._take_windows([Source(self, row, length) for row, length in enumerate(lengths)], width)

    def copy_moving_rows(self, sources: Sequence[Source], slots: int, capacity: int) -> Arrays:
        return []

    def take(self, sources: Sequence[Source], slots: int, capacity: int) -> None:
        held = [(self, row) for row in range(len(self._dropped))]
        if held != [source[:2] for source in sources]:  # or only another group of the batch is changing
            self._take_windows(sources, 0)

    def _take_windows(self, sources: Sequence[Source], width: int) -> None:
        windows = [layer._row(row, layer._seen(row, length)) for layer, row, length in sources]
        longest = min(self._memory, max(source.length for source in sources))
        self._fill(self._zeros(len(sources), longest + max(width, WINDOW_SLACK)), dict(enumerate(windows)))
        self._dropped = [max(0, source.length - self._memory) for source in sources]

    def _seen(self, row: int, length: int) -> slice:
        end = length - self._dropped[row]
        return slice(max(0, end - self._memory), end)

    def span(self, row: int, start: int, end: int) -> Arrays:
        return []

    def snapshot(self, row: int, length: int) -> Arrays:
        seen = self._seen(row, length)
        return super().span(row, seen.start, seen.stop)

    def restore(self, spans: list[Arrays], snapshot: Arrays, length: int, capacity: int) -> None:
        held = min(length, self._memory)
        super().restore([snapshot] if snapshot else [], [], held, held + WINDOW_SLACK)
        self._dropped = [length - held]
