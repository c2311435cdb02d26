"""Keys and values for rows of different lengths. Rows are padded on the right, so undoing is subtraction."""

import copy
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import mlx.core as mx
import numpy as np

from .footprint import WINDOW_SLACK
from .layer import Arrays, Layer, Pass, Source

# Rows of a layer's buffers, and the slots to copy from them.
_Piece = tuple[Arrays, slice, slice]


class _Slots:
    """The slots that a pass writes and reads, given how many each row has filled."""

    def __init__(self, filled: Sequence[int], width: int, window: int | None) -> None:
        self.filled, self.width = filled, width
        self.level = min(filled) == max(filled)
        self.start = max(0, min(filled) - window + 1) if window else 0
        self.end = max(filled) + width

    @cached_property
    def written(self) -> mx.array:
        """`[rows, 1, width, 1]`, which broadcasts against both the buffers and the attention scores."""
        slots = np.array(self.filled, np.int32)[:, None] + np.arange(self.width, dtype=np.int32)
        return mx.array(slots[:, None, :, None])

    def write(self, buffer: mx.array, new: mx.array) -> mx.array:
        if not self.level:
            return mx.put_along_axis(buffer, self.written, new, axis=2)
        buffer[:, :, self.end - self.width : self.end] = new
        return buffer

    def mask(self, window: int | None, as_array: bool) -> mx.array | str | None:
        if self.level and (not window or self.end - self.start <= window):
            if self.width == 1:
                return None
            if not as_array:
                return "causal"
        queries = self.written[0, 0] if self.level else self.written
        keys = mx.arange(self.start, self.end)
        return (keys <= queries) & (keys > queries - window) if window else keys <= queries


def _buffer(index: int) -> property:
    def replace(layer: "FullAttention", buffer: mx.array) -> None:
        layer.arrays()[index] = buffer

    return property(lambda layer: layer.arrays()[index], replace)


class FullAttention(Layer):
    """Buffers are `[rows, heads, capacity, width]`, and token `i` of a row lies in slot `i`."""

    window: int | None = None

    def __init__(self, like: Arrays) -> None:
        self._buffers = [mx.zeros((1, part.shape[1], 0, part.shape[3]), part.dtype) for part in like]
        self._step = Pass([0], 0, False)
        self._advanced = False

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
        return self._slots().mask(window_size or self.window, return_array)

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
        slots = self._slots()
        self._buffers = [slots.write(*pair) for pair in zip(self._buffers, parts, strict=True)]
        self._advanced = True

    def _visible(self) -> Arrays:
        slots = self._slots()
        return [buffer[:, :, slots.start : slots.end] for buffer in self._buffers]

    def _slots(self) -> _Slots:
        step = self._step
        if self.window not in step.slots:
            step.slots[self.window] = _Slots(self._filled(step.lengths), step.width, self.window)
        return step.slots[self.window]

    def _filled(self, lengths: Sequence[int]) -> Sequence[int]:
        return lengths

    # What the engine calls.

    def blank(self) -> Self:
        layer = copy.copy(self)
        FullAttention.__init__(layer, self._buffers)
        return layer

    def arrays(self) -> Arrays:
        return self._buffers

    def open(self, step: Pass) -> Self:
        self._step, self._advanced = step, False
        return self

    def commit(self, keep: Sequence[int]) -> None:
        return None

    def take(self, sources: Sequence[Source], capacity: int) -> None:
        pieces: list[_Piece] = []
        for source in sources:
            # Neighbouring rows are copied together.
            for _, run in groupby(enumerate(source.rows), lambda pair: pair[1] - pair[0]):
                places, rows = zip(*run, strict=True)
                longest = max(source.lengths[place] for place in places)
                pieces.append((source.layer._buffers, slice(rows[0], rows[-1] + 1), slice(0, longest)))
        self._fill(pieces, capacity)

    def _fill(self, pieces: Sequence[_Piece], capacity: int) -> None:
        count = sum(rows.stop - rows.start for _, rows, _ in pieces)
        filled = []
        for index, like in enumerate(self._buffers):
            buffer, at = mx.zeros((count, like.shape[1], capacity, like.shape[3]), like.dtype), 0
            for buffers, rows, slots in pieces:
                part = buffers[index][rows, :, slots]
                buffer[at : at + part.shape[0], :, : part.shape[2]] = part
                at += part.shape[0]
            filled.append(buffer)
        self._buffers = filled

    def span(self, row: int, start: int, end: int) -> Arrays:
        # Adding copies. `mx.contiguous` may return a view, which would pin more than is counted.
        return [buffer[row : row + 1, :, start:end] + 0 for buffer in self._buffers]

    def restore(self, spans: list[Arrays], snapshot: Arrays, length: int, capacity: int) -> None:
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
        self._take_windows([Source(self, list(range(len(lengths))), list(lengths))], width)

    def take(self, sources: Sequence[Source], capacity: int) -> None:
        self._take_windows(sources, 0)

    def _take_windows(self, sources: Sequence[Source], width: int) -> None:
        rows = [
            (source.layer, row, length)
            for source in sources
            for row, length in zip(source.rows, source.lengths, strict=True)
        ]
        pieces = [
            (layer._buffers, slice(row, row + 1), layer._seen(row, length)) for layer, row, length in rows
        ]
        longest = min(self._memory, max(length for _, _, length in rows))
        self._fill(pieces, longest + max(width, WINDOW_SLACK))
        self._dropped = [max(0, length - self._memory) for _, _, length in rows]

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
