"""The one contract that every kind of layer cache keeps.

A pass is `open`, the model's own calls, then `commit`, which keeps a number of tokens per row and
forgets the rest. What a layer holds for a prefix is a *span* per range of tokens (full attention),
or one *snapshot* that is valid only at its end (windows and recurrent state).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import add
from typing import Any, NamedTuple, Self

import mlx.core as mx

Arrays = list[mx.array]
# A pass that starts early is launched at its 2nd layer, and then at every 8th. MLX queues only ten command
# buffers, so the device soon needs more work, but each launch costs the host time.
_FIRST_LAUNCH, _LAUNCH_STRIDE = 2, 8


def copied(array: mx.array) -> mx.array:
    """Adds zero to force a copy. A slice, even after `mx.contiguous`, can keep its whole buffer in memory."""
    return array + mx.array(0, array.dtype)


class BidirectionalMask(NamedTuple):
    """For the tokens of an image that attend to one another in both directions."""

    tokens: mx.array  # `[width, 1]`: how many later ones each token of the pass sees
    only_windows: bool  # full attention stays causal


@dataclass(eq=False)
class Pass:
    """Where one forward pass writes. Layers share it, so each index and mask is built once."""

    lengths: list[int]
    width: int
    tentative: bool = False  # which of its tokens are kept is known only afterwards
    counts: list[int] | None = None  # where rows are padded, how many of each one's tokens are real
    shifts: list[int] | None = None
    bidirectional: BidirectionalMask | None = None
    launch_early: bool = False
    slots: dict[Any, Any] = field(default_factory=dict)  # by kind of layer
    _kept: tuple[mx.array, mx.array] | None = None
    _layers_begun: int = 0

    def begin_layer(self, inputs: Arrays) -> None:
        """A layer calls this as its graph is built, so that an idle device can start on those before it."""
        self._layers_begun += 1
        if self.launch_early and self._layers_begun % _LAUNCH_STRIDE == _FIRST_LAUNCH:
            mx.async_eval(inputs)

    def kept(self, keep: Sequence[int]) -> tuple[mx.array, mx.array]:
        """What the pass's one commit keeps of each row, as a count and as a mask `[rows, width]`."""
        self._kept = self._kept or (
            mx.array(list(keep)),
            mx.array([[at < count for at in range(self.width)] for count in keep]),
        )
        return self._kept

    @cached_property
    def offset(self) -> int | mx.array:
        """The position of each row's first new token."""
        positions = list(map(add, self.lengths, self.shifts)) if self.shifts else self.lengths
        return positions[0] if len(positions) == 1 else mx.array(positions)


class Source(NamedTuple):
    """A row that a layer cache takes over when a batch is regrouped. It may be one of its own."""

    layer: Any
    row: int
    length: int


class LayerCache(ABC):
    @abstractmethod
    def blank(self) -> Self:
        """An empty layer of the same shape, with one row."""

    @abstractmethod
    def arrays(self) -> Arrays: ...

    @abstractmethod
    def open(self, step: Pass) -> Any:
        """Get ready for a pass, and return the object that the model takes as this layer's cache."""

    def commit(self, keep: Sequence[int]) -> None:  # noqa: B027
        """Keep so many of each row's new tokens. Full attention has nothing to do: its lengths say it all."""

    @abstractmethod
    def take(self, sources: Sequence[Source], slots: int, capacity: int) -> None:
        """Hold exactly these rows, in buffers with room for `slots` rows of `capacity` tokens."""

    def copy_moving_rows(self, sources: Sequence[Source], slots: int, capacity: int) -> Arrays:
        """Copy the rows that change slots. The caller evaluates these, so that `take` can work in place."""
        return []

    @abstractmethod
    def restore(self, spans: list[Arrays], snapshot: Arrays, length: int, capacity: int) -> None:
        """Become one row of `length` tokens. The last span may run past that."""

    def span(self, row: int, start: int, end: int) -> Arrays:
        return []

    def snapshot(self, row: int, length: int) -> Arrays:
        return []

    def bookmark(self) -> Any:
        """What `rewind` needs to undo the passes that follow."""
        return None

    def rewind(self, bookmark: Any) -> None:
        return None
