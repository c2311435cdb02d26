"""Attention caches for rows of unlike length that share a pass.

The rows are kept in groups of like length, each an ordinary layer cache with buffers of its own. A model runs
its projections over all rows, and hands their keys to the engine's attention, which takes one group at a
time. So a model that reads the keys itself cannot use these caches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import mlx.core as mx

from .attention import FullAttention
from .layer import Arrays, Pass


@dataclass
class GroupedArrays:
    """What a model gets in place of its keys, or of its values."""

    layer: "GroupedAttention"
    parts: Sequence[Any]


class _GroupedPass(NamedTuple):
    """What the layers of one pass share."""

    steps: list[Pass]  # one for each group
    masks: list[tuple[mx.array, list[Any]]]  # each mask of all rows, with the groups' own


class GroupedAttention:
    """Stands for a layer cache in a running batch. A regroup takes it apart, and builds another."""

    def __init__(self, groups: list[FullAttention], sizes: list[int]) -> None:
        self.groups = groups
        self.rows = [slice(*each) for each in pairwise(accumulate(sizes, initial=0))]  # of each group
        self._step, self._advanced = Pass([0], 0), False

    def __getattr__(self, name: str) -> Any:
        """The groups are all of one kind, so the first answers for their `window`, `blank` and the like."""
        return getattr(self.groups[0], name)

    # What mlx-lm's models call.

    @property
    def offset(self) -> int | mx.array:
        return self._step.offset + self._step.width if self._advanced else self._step.offset

    @property
    def keys(self) -> mx.array:
        return self.groups[0].keys

    @keys.setter
    def keys(self, buffer: mx.array) -> None:
        """A pipeline reassigns them, to tie what it sends into the graph."""
        self.groups[0].keys = buffer

    def make_mask(self, width: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        """The groups' masks, padded on the right. It is computed only for a model that changes it."""
        masks = [group.make_mask(width, return_array, window_size) for group in self.groups]
        longest = max(group.num_keys for group in self.groups)
        joined = mx.zeros((self.rows[-1].stop, 1, width, longest), mx.bool_)
        for group, rows, mask in zip(self.groups, self.rows, masks, strict=True):
            count = group.num_keys
            causal = mask if isinstance(mask, mx.array) else mx.tri(width, count, count - width, mx.bool_)
            joined[rows, :, :, :count] = causal
        self._shared.masks.append((joined, masks))
        return joined

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[GroupedArrays, GroupedArrays]:
        self._step.begin_layer([keys, values])
        self._advanced = True
        pairs = zip(self.groups, self.rows, strict=True)
        return self._fetched([group.update_and_fetch(keys[rows], values[rows]) for group, rows in pairs])

    def keys_and_values(self) -> tuple[GroupedArrays, GroupedArrays]:
        return self._fetched([group.keys_and_values() for group in self.groups])

    def _fetched(self, pairs: list[tuple[Any, Any]]) -> tuple[GroupedArrays, GroupedArrays]:
        keys, values = zip(*pairs, strict=True)
        return GroupedArrays(self, keys), GroupedArrays(self, values)

    # What the engine calls.

    def split_mask(self, mask: Any) -> list[Any]:
        if not isinstance(mask, mx.array):
            return [mask] * len(self.groups)
        for joined, masks in self._shared.masks:
            if mask is joined:
                return masks
        mask = mx.broadcast_to(mask, mx.broadcast_shapes(mask.shape, (self.rows[-1].stop, 1, 1, 1)))
        return [mask[rows, ..., : group.num_keys] for group, rows in zip(self.groups, self.rows, strict=True)]

    @property
    def _shared(self) -> _GroupedPass:
        step = self._step
        if _GroupedPass not in step.slots:
            steps = [Pass(step.lengths[rows], step.width) for rows in self.rows]
            step.slots[_GroupedPass] = _GroupedPass(steps, [])
        return step.slots[_GroupedPass]

    def locate(self, row: int) -> tuple[FullAttention, int]:
        pairs = zip(self.groups, self.rows, strict=True)
        return next((group, row - rows.start) for group, rows in pairs if row < rows.stop)

    def arrays(self) -> Arrays:
        return [array for group in self.groups for array in group.arrays()]

    def open(self, step: Pass) -> Self:
        self._step, self._advanced = step, False
        for group, own in zip(self.groups, self._shared.steps, strict=True):
            group.open(own)
        return self

    def commit(self, keep: Sequence[int]) -> None:
        for group, rows in zip(self.groups, self.rows, strict=True):
            group.commit(keep[rows])

    def span(self, row: int, start: int, end: int) -> Arrays:
        group, row = self.locate(row)
        return group.span(row, start, end)

    def snapshot(self, row: int, length: int) -> Arrays:
        group, row = self.locate(row)
        return group.snapshot(row, length)
