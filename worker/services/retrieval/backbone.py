"""The contract between the transformer that reads a batch and everything around it."""

from collections.abc import Callable, Generator, Sequence
from typing import Protocol

import mlx.core as mx
import numpy as np

from .inputs import Row

Sliced = Generator[None, None, mx.array]  # work that pauses now and then, and returns its result at the end


class PaddedBatch:
    """Rows padded on the right. `tokens` and `segments` are `[rows, width]`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        lengths = [len(row.tokens) for row in rows]
        tokens, segments = np.zeros((2, len(rows), max(lengths)), np.int32)
        for index, row in enumerate(rows):
            tokens[index] = row.tokens[-1]  # another token might overflow float16, and no mask hides a NaN
            tokens[index, : lengths[index]] = row.tokens
            segments[index, : lengths[index]] = row.segments
        self.tokens, self.segments, self.lengths = mx.array(tokens), mx.array(segments), mx.array(lengths)
        self.unpooled = mx.array([row.unpooled for row in rows])
        self.uneven_lengths = self.lengths if min(lengths) < max(lengths) else None  # what a mask needs


class Backbone(Protocol):
    def hidden_states(self, batch: PaddedBatch, slice_tokens: int) -> Sliced:
        """[rows, tokens, width], pausing after about as much work as a pass over `slice_tokens` takes."""
        ...

    def row_bytes(self, tokens: int) -> int:
        """The most memory that one row of a pass takes, beside the weights."""
        ...


def through_layers(
    x: mx.array, layers: Sequence[Callable[[mx.array], mx.array]], slice_tokens: int
) -> Sliced:
    """Bidirectional attention cannot be run in chunks of tokens, so such a pass pauses between layers."""
    layers_per_slice = max(1, len(layers) * slice_tokens // (x.shape[0] * x.shape[1]))
    for depth, layer in enumerate(layers):
        if depth and depth % layers_per_slice == 0:
            yield
        x = layer(x)
        mx.eval(x)  # so that only one layer's work is in memory
    return x
