"""mlx-lm's own caches, and which of the engine's layer caches takes the place of each."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from ..kv.attention import ChunkedAttention, FullAttention, QuantizedAttention, SlidingAttention
from ..kv.layer import Arrays, LayerCache
from ..kv.recurrent import RecurrentState
from .guard import internal


def native_caches(module: Any) -> list[Any]:
    """Empty ones, one for each of the model's layers that has a cache."""
    return make_prompt_cache(module)


def flatten(caches: list[Any]) -> list[Any]:
    """A layer that has several caches takes them as one bundle, a `CacheList`."""
    return [part for each in caches for part in (each.caches if bundle_size(each) else [each])]


def bundle_size(native: Any) -> int:
    return len(native.caches) if _kind(native) == "CacheList" else 0


def bundled(caches: Iterator[Any], size: int) -> Any:
    """The cache of one layer, made of the next of `caches`."""
    return internal("models.cache:CacheList")(*islice(caches, size)) if size else next(caches)


def translate(native: Any, kv_bits: int | None) -> LayerCache:
    """An empty layer cache with the shapes of `native`, which must have seen a token."""
    kind = _kind(native)
    if kind == "ArraysCache" and all(isinstance(part, mx.array) for part in native.cache):
        return _recurrent_state(type(native))(native.cache)
    if kind in ("KVCache", "RotatingKVCache", "ChunkedKVCache") and native.keys is not None:
        like = [native.keys[:, :, :1], native.values[:, :, :1]]
        if kind == "KVCache":
            return QuantizedAttention(like, kv_bits) if kv_bits else FullAttention(like)
        if kind == "ChunkedKVCache":
            return ChunkedAttention(like)
        if not native.keep:
            return SlidingAttention(like, native.max_size)
    raise TypeError(f"it keeps caches of its own, such as {type(native).__module__}.{type(native).__name__}")


def _kind(native: Any) -> str | None:
    """The class's name, unless it is a family's own, which may behave differently."""
    return type(native).__name__ if type(native).__module__ == make_prompt_cache.__module__ else None


@cache
def _recurrent_state(arrays_cache: Any) -> type[RecurrentState]:
    """Models index this cache and ask it for masks, and some test its class, so it inherits from mlx-lm's."""

    class State(RecurrentState, arrays_cache):
        def __init__(self, like: Arrays) -> None:
            arrays_cache.__init__(self, len(like))
            super().__init__(like)

    return State
