"""The live caches of rows that run together.

Whatever rebuilds them works a layer at a time, and lets go of the old layer before it starts the
next, so the old and the new never both take their full size.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from .footprint import capacity_for
from .layer import Arrays, Layer, Pass, Source

Stored = list[Arrays]  # a span or a snapshot of every layer in a batch


class Stack:
    """The layers of one network, and the number of tokens that each row has in them."""

    def __init__(self, layers: list[Layer], lengths: list[int]) -> None:
        self.layers = layers
        self.lengths = lengths

    def open(self, width: int, tentative: bool) -> list[Any]:
        step = Pass(self.lengths, width, tentative)
        return [layer.open(step) for layer in self.layers]

    def commit(self, keep: Sequence[int]) -> None:
        for layer in self.layers:
            layer.commit(keep)
        self.lengths = [length + kept for length, kept in zip(self.lengths, keep, strict=True)]

    def arrays(self) -> Arrays:
        return [array for layer in self.layers for array in layer.arrays()]

    @contextmanager
    def borrowed(self, tokens: int) -> Iterator[None]:
        """Forget on exit the passes made inside, which may add this many tokens."""
        self.open(tokens, False)  # a window makes its room now, so it drops nothing that is needed again
        lengths, bookmarks = self.lengths, [layer.bookmark() for layer in self.layers]
        yield
        self.lengths = lengths
        for layer, bookmark in zip(self.layers, bookmarks, strict=True):
            layer.rewind(bookmark)


class Batch:
    """One stack for the model, and after it one for its draft model if it has one."""

    def __init__(self, stacks: list[Stack], capacity: int) -> None:
        self.stacks = stacks
        self.capacity = capacity

    @classmethod
    def blank(cls, blueprints: Sequence[Sequence[Layer]], lengths: list[int], capacity: int) -> "Batch":
        return cls([Stack([layer.blank() for layer in layers], lengths) for layers in blueprints], capacity)

    @property
    def lengths(self) -> list[int]:
        return self.stacks[0].lengths

    @property
    def layers(self) -> list[Layer]:
        return [layer for stack in self.stacks for layer in stack.layers]

    def restore(self, spans: Sequence[Stored], snapshot: Stored | None, consume: bool = False) -> None:
        """Fill a blank batch of one row. With `consume`, the spans are emptied as they are copied."""
        for index, layer in enumerate(self.layers):
            parts = [span[index] for span in spans]
            layer.restore(parts, snapshot[index] if snapshot else [], self.lengths[0], self.capacity)
            mx.eval(layer.arrays())
            if consume:
                for part in parts:
                    part.clear()

    def export(self, row: int, ranges: Sequence[tuple[int, int]], consume: bool = False) -> list[Stored]:
        """Copy out a span for each range. With `consume`, the batch is emptied as it is copied."""
        spans: list[Stored] = [[] for _ in ranges]
        for stack in self.stacks:
            for index, layer in enumerate(stack.layers):
                for span, (start, end) in zip(spans, ranges, strict=True):
                    span.append(layer.span(row, start, end))
                if consume:
                    mx.eval([span[-1] for span in spans])
                    stack.layers[index] = layer.blank()
        mx.eval(spans)
        return spans

    def snapshot(self, row: int) -> Stored:
        stored = [layer.snapshot(row, self.lengths[row]) for layer in self.layers]
        mx.eval(stored)
        return stored

    @classmethod
    def of_rows(cls, parts: Sequence[tuple["Batch", list[int]]]) -> "Batch":
        """The given rows of the given batches, which are spent. This is how rows join, leave and grow."""
        capacity = capacity_for(max(batch.lengths[row] for batch, rows in parts for row in rows))
        stacks = []
        for place in range(len(parts[0][0].stacks)):
            olds = [(batch.stacks[place], rows) for batch, rows in parts]
            lengths = [[stack.lengths[row] for row in rows] for stack, rows in olds]
            layers = []
            while olds[0][0].layers:
                layers.append(_take_layer(olds, lengths, capacity))
            stacks.append(Stack(layers, [length for part in lengths for length in part]))
        return cls(stacks, capacity)


def _take_layer(olds: Sequence[tuple[Stack, list[int]]], lengths: list[list[int]], capacity: int) -> Layer:
    sources = [
        Source(stack.layers.pop(0), rows, kept) for (stack, rows), kept in zip(olds, lengths, strict=True)
    ]
    layer = sources[0].layer.blank()
    layer.take(sources, capacity)
    mx.eval(layer.arrays())
    return layer
