"""A cache that only its architecture understands. It holds one row, and cannot undo or share tokens."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import mlx.core as mx
from mlx.utils import tree_flatten

from .layer import Arrays, LayerCache, Pass, Source


class OpaqueCache(LayerCache):
    def __init__(self, empty: Any) -> None:
        self._empty = empty
        self._native = copy.deepcopy(empty)

    def blank(self) -> Self:
        return type(self)(self._empty)

    def arrays(self) -> Arrays:
        state = getattr(self._native, "state", [])
        return [value for _, value in tree_flatten(state) if isinstance(value, mx.array)]

    def open(self, step: Pass) -> Any:
        return self._native

    def commit(self, keep: Sequence[int]) -> None:
        return None

    def take(self, sources: Sequence[Source], slots: int, capacity: int) -> None:
        (source,) = sources
        self._native = source.layer._native

    def restore(self, spans: list[Arrays], snapshot: Arrays, length: int, capacity: int) -> None:
        assert length == 0
