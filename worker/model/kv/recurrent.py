"""Recurrent state. It cannot be trimmed, so a rejected draft is undone by running the layer again."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Self

import mlx.core as mx

from .layer import Arrays, LayerCache, Pass, Source

Replay = Callable[[mx.array], object]  # writes a pass's state again, given the mask of tokens to keep


class RecurrentState(LayerCache):
    """An undo waits until the state is next read, so the host builds it while the device has other work.

    The state may never be read again. So a replay holds this cache only weakly, or the two would form a cycle
    that keeps the state in memory.
    """

    def __init__(self, like: Arrays) -> None:
        self._undo: tuple[Replay, mx.array, mx.array] | None = None
        self.lengths: mx.array | None = None  # of each row, where a pass is padded; the model reads it
        self.cache = [mx.zeros((1, *part.shape[1:]), part.dtype) for part in like]
        self.step = Pass([0], 0)
        self.replay: tuple[Replay, Arrays] | None = None  # of the open pass, with the state before it
        self._before: Arrays | None = None  # the state before a tentative pass, which may be rejected whole

    @property
    def cache(self) -> Any:
        """The state, under the name by which mlx-lm reads it. It is lazy: a waiting undo is built first."""
        self._finish_undo()
        return self._state

    @cache.setter
    def cache(self, state: Any) -> None:
        self._state, self._undo = state, None

    def blank(self) -> Self:
        return type(self)(self._state)

    def arrays(self) -> Arrays:
        return self.cache

    def open(self, step: Pass) -> Self:
        self.step = step
        # Reading the state would build a waiting undo too soon, and a model that can undo never rewinds.
        self._before = self.bookmark() if step.tentative and not self._undo else None
        if step.counts:
            self.lengths = mx.array(step.counts)
        return self

    def allow_undo(self, replay: Replay) -> None:
        """Call this before a tentative pass writes the state."""
        self.replay = replay, self.bookmark()

    def commit(self, keep: Sequence[int]) -> None:
        if self._before and not any(keep):
            self.rewind(self._before)
        elif self.step.tentative and min(keep) < self.step.width:
            assert self.replay, "this layer cannot undo a token"
            replay, self._state = self.replay
            self._undo = replay, *self.step.kept(keep)
        self.lengths = self.replay = self._before = None

    def _finish_undo(self) -> None:
        if not self._undo:
            return
        (replay, lengths, mask), self._undo = self._undo, None
        # Another pass may be open by now. A mixer counts its lengths down, so each layer gets its own handle.
        of_open_pass, self.lengths = self.lengths, mx.array(lengths)
        replay(mask)
        self.lengths = of_open_pass

    def bookmark(self) -> Arrays:
        return list(self.cache)

    def rewind(self, bookmark: Arrays) -> None:
        self.cache = list(bookmark)

    def take(self, sources: Sequence[Source], slots: int, capacity: int) -> None:
        by_layer = groupby(sources, lambda source: source.layer)
        runs = [(layer, mx.array([source.row for source in run])) for layer, run in by_layer]
        self.cache = [
            mx.concatenate([layer.cache[index][rows] for layer, rows in runs])
            for index in range(len(self.cache))
        ]

    def snapshot(self, row: int, length: int) -> Arrays:
        return [part[mx.array([row])] for part in self.cache]  # a copy: a slice would pin its whole batch

    def restore(self, spans: list[Arrays], snapshot: Arrays, length: int, capacity: int) -> None:
        if snapshot:
            self.cache = [mx.array(part) for part in snapshot]
