"""The contract between the transformer that reads a batch and everything around it."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import mlx.core as mx
import numpy as np

from .inputs import Row

T = TypeVar("T")
Sliced = Generator[None, None, T]  # work that pauses now and then, and returns its result at the end


class PaddedBatch(NamedTuple):
    """Rows padded on the right."""

    tokens: mx.array  # [rows, width]
    segments: mx.array  # [rows, width]
    lengths: mx.array  # [rows]
    unpooled: mx.array  # [rows]
    padded: bool

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "PaddedBatch":
        lengths = [len(row.tokens) for row in rows]
        tokens, segments = np.zeros((2, len(rows), max(lengths)), np.int32)
        for index, row in enumerate(rows):
            tokens[index, : lengths[index]] = row.tokens
            segments[index, : lengths[index]] = row.segments
        unpooled = mx.array([row.unpooled for row in rows])
        padded = min(lengths) < max(lengths)
        return cls(mx.array(tokens), mx.array(segments), mx.array(lengths), unpooled, padded)


class Backbone(Protocol):
    width: int  # of a hidden state
    vocabulary: int

    def hidden_states(self, batch: PaddedBatch, slice_tokens: int) -> Sliced[mx.array]:
        """[rows, tokens, width], pausing after about as much work as a pass over `slice_tokens` takes."""
        ...

    def row_bytes(self, tokens: int) -> int:
        """The most memory that one row of a pass takes, beside the weights."""
        ...


def through_layers(
    x: mx.array, layers: Sequence[Callable[[mx.array], mx.array]], slice_tokens: int
) -> Sliced[mx.array]:
    """Bidirectional attention cannot be run in chunks of tokens, so such a pass pauses between layers."""
    layers_per_slice = max(1, len(layers) * slice_tokens // (x.shape[0] * x.shape[1]))
    for depth, layer in enumerate(layers):
        if depth and depth % layers_per_slice == 0:
            yield
        x = layer(x)
        mx.eval(x)  # so that only one layer's work is in memory
    return x
