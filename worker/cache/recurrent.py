"""Recurrent state. It cannot be trimmed, so a rejected draft is undone by running the layer again."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from .layer import Arrays, Layer, Pass, Source


class RecurrentState(ArraysCache, Layer):
    def __init__(self, like: Arrays) -> None:
        super().__init__(len(like))
        self.cache: Any = [mx.zeros((1, *part.shape[1:]), part.dtype) for part in like]
        self.tentative = False
        # Set during a tentative pass by whatever wrote the state. It takes the mask of tokens to keep.
        self.replay: Callable[[mx.array | None], object] | None = None
        self._before: Arrays = []
        self._width = 0

    def blank(self) -> Self:
        return type(self)(self.cache)

    def arrays(self) -> Arrays:
        return self.cache

    def open(self, step: Pass) -> Self:
        self.tentative, self._width = step.tentative, step.width
        self._before = self.bookmark() if step.tentative else []
        return self

    def commit(self, keep: Sequence[int]) -> None:
        if min(keep) < self._width:
            assert self.replay, "this layer cannot undo a token"
            self.rewind(self._before)
            self.prepare(lengths=keep)
            self.replay(self.make_mask(self._width))
            self.finalize()
        self.replay, self._before = None, []

    def bookmark(self) -> Arrays:
        return list(self.cache)

    def rewind(self, bookmark: Arrays) -> None:
        self.cache = list(bookmark)

    def take(self, sources: Sequence[Source], capacity: int) -> None:
        self.cache = [
            mx.concatenate([source.layer.cache[index][mx.array(source.rows)] for source in sources])
            for index in range(len(self.cache))
        ]

    def snapshot(self, row: int, length: int) -> Arrays:
        return [part[mx.array([row])] for part in self.cache]  # a copy: a slice would pin its whole batch

    def restore(self, spans: list[Arrays], snapshot: Arrays, length: int, capacity: int) -> None:
        if snapshot:
            self.cache = [mx.array(part) for part in snapshot]


class ReplayableMixer(nn.Module):
    """Stands in for a gated-delta mixer, and leaves its cache a way to redo a pass cheaply."""

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer

    def __call__(self, inputs: mx.array, mask: mx.array | None = None, cache: Any = None) -> mx.array:
        if not (isinstance(cache, RecurrentState) and cache.tentative):
            return self.mixer(inputs, mask, cache)
        # The projections hold nearly all the weights, so both runs share their results.
        mixer = copy.copy(self.mixer)
        for name, projection in self.mixer.items():
            if name.startswith("in_proj"):
                mixer[name] = _constant(projection(inputs))
        cache.replay = lambda kept: mixer(inputs, kept, cache)
        return mixer(inputs, mask, cache)


def _constant(result: mx.array) -> Callable[[mx.array], mx.array]:
    return lambda _: result
