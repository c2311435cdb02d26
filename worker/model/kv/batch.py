"""The live caches of rows that run together.

Where memory is short, a copy goes one layer at a time and frees each old layer before it starts the next, so
the old and the new caches never both take their full size. Otherwise all layers are copied in one evaluation.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import mlx.core as mx

from ...plan.ops import RowGroup
from .attention import FullAttention
from .grouped import GroupedAttention
from .layer import Arrays, LayerCache, Pass, Source

Stored = list[Arrays]  # a span or a snapshot of every layer in a batch


class Stack:
    """The layers of one network, and the number of tokens that each row has in them."""

    def __init__(self, layers: list[LayerCache], lengths: list[int], shifts: list[int] | None = None) -> None:
        self.layers = layers
        self.lengths = lengths
        self.shifts = shifts or [0] * len(lengths)  # each row's next position minus its length

    def open(self, width: int, **options: Any) -> list[Any]:
        """The caches that the model takes for a pass. `options` are fields of `Pass`."""
        step = Pass(self.lengths, width, shifts=self.shifts, **options)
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
        self.open(tokens)  # a window makes its room now, so it drops nothing that is needed again
        lengths, bookmarks = self.lengths, [layer.bookmark() for layer in self.layers]
        yield
        self.lengths = lengths
        for layer, bookmark in zip(self.layers, bookmarks, strict=True):
            layer.rewind(bookmark)


class BatchCache:
    """One stack for the model, and after it one for a drafter that has a cache of its own."""

    def __init__(self, stacks: list[Stack]) -> None:
        self.stacks = stacks

    @classmethod
    def restore(
        cls,
        cache_templates: Sequence[Sequence[LayerCache]],
        length: int,
        capacity: int,
        spans: Sequence[Stored] = (),
        snapshot: Stored | None = None,
        move: bool = False,
    ) -> "BatchCache":
        """One row of `length` tokens. It is lazy unless `move`, which empties the spans as it copies them."""
        cache = cls([Stack([layer.blank() for layer in layers], [length]) for layers in cache_templates])
        for index, layer in enumerate(cache.layers):
            parts = [span[index] for span in spans]
            layer.restore(parts, snapshot[index] if snapshot else [], length, capacity)
            if move:
                mx.eval(layer.arrays())
                for part in parts:
                    part.clear()
        return cache

    @property
    def layers(self) -> list[LayerCache]:
        return [layer for stack in self.stacks for layer in stack.layers]

    def arrays(self) -> Arrays:
        return [array for stack in self.stacks for array in stack.arrays()]

    def export(self, row: int, ranges: Sequence[tuple[int, int]], snapshot: bool, move: bool) -> list[Stored]:
        """A span for each range, and last any snapshot. Lazy unless `move`, which empties the batch."""
        entries: list[Stored] = [[] for _ in range(len(ranges) + snapshot)]
        for stack in self.stacks:
            for index, layer in enumerate(stack.layers):
                for entry, (start, end) in zip(entries, ranges, strict=False):
                    entry.append(layer.span(row, start, end))
                if snapshot:
                    entries[-1].append(layer.snapshot(row, stack.lengths[row]))
                if move:
                    mx.eval([entry[-1] for entry in entries])
                    stack.layers[index] = layer.blank()
        return entries

    def regroup(self, batches: Mapping[int, "BatchCache"], groups: list[RowGroup], by_layer: bool) -> None:
        """Hold exactly these rows, which is how rows join, leave and grow. The other batches are emptied."""
        for which, stack in enumerate(self.stacks):
            rows = [(batches[batch].stacks[which], row) for group in groups for batch, row in group.rows]
            others = {other for other, _ in rows} - {stack}
            every = range(len(stack.layers))
            rounds = [[index] for index in every] if by_layer else [every]
            for indices in rounds:
                _regroup_layers(stack, rows, indices, groups)
                for other in others:
                    for index in indices:
                        other.layers[index] = other.layers[index].blank()
                # Only the graph still holds the old buffers, so each is freed as soon as it is copied.
                mx.eval([stack.layers[index].arrays() for index in indices])
            stack.lengths = [other.lengths[row] for other, row in rows]
            stack.shifts = [other.shifts[row] for other, row in rows]


def _regroup_layers(
    stack: Stack, rows: list[tuple[Stack, int]], indices: Sequence[int], groups: list[RowGroup]
) -> None:
    work: list[Any] = []  # a layer, and the arguments of its `take`
    made: dict[int, Any] = {}
    sizes = [len(group.rows) for group in groups]
    for index in indices:
        sources, layer = (_source(other, index, row) for other, row in rows), stack.layers[index]
        if not isinstance(layer, FullAttention | GroupedAttention):  # its size does not depend on a length
            work.append((layer, list(sources), len(rows), 0))
            continue
        layers = []
        for group in groups:
            own = list(islice(sources, len(group.rows)))
            layers.append(layer.blank() if group.host is None else own[group.host].layer)
            work.append((layers[-1], own, group.slots, group.capacity))
        made[index] = GroupedAttention(layers, sizes) if len(groups) > 1 else layers[0]
    mx.eval([layer.copy_moving_rows(*arguments) for layer, *arguments in work])
    for layer, *arguments in work:
        layer.take(*arguments)
    for index, layer in made.items():
        stack.layers[index] = layer


def _source(stack: Stack, index: int, row: int) -> Source:
    layer = stack.layers[index]
    place = layer.locate(row) if isinstance(layer, GroupedAttention) else (layer, row)
    return Source(*place, stack.lengths[row])
