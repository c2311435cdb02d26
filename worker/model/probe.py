"""Learn a model's caches by running it, so that no table of architectures is needed."""

import logging
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import (
    ArraysCache,
    CacheList,
    ChunkedKVCache,
    KVCache,
    RotatingKVCache,
    make_prompt_cache,
)

from ..cache.attention import ChunkedAttention, FullAttention, QuantizedAttention, SlidingAttention
from ..cache.layer import LayerCache
from ..cache.opaque import OpaqueCache
from ..cache.recurrent import RecurrentState, make_mixers_replayable
from ..plan.spec import ModelSpec
from . import checks
from .measure import measure
from .network import Network
from .probe_store import ProbeResult, ProbeStore

log = logging.getLogger(__name__)


def build_network(
    module: Any, config: dict[str, Any], kv_bits: int | None, store: ProbeStore
) -> tuple[Network, ModelSpec]:
    make_mixers_replayable(module)
    native = make_prompt_cache(module)
    module(mx.array([checks.TOKENS[:-1]]), cache=native)
    expected = module(mx.array([checks.TOKENS[-1:]]), cache=native)[0, -1].astype(mx.float32)
    if result := store.read():  # then only shapes are needed, and nothing above is computed
        network = _translated(module, native, expected.size, kv_bits)
        network.can_batch = network.can_undo = True
        network.final_norm = checks.norm_candidates(module)[result.final_norm]
        return network, result.spec
    network, final_norm = _checked(module, native, expected, kv_bits)
    spec = measure(network, config)
    if spec.can_batch and spec.can_undo and final_norm is not None:
        store.write(ProbeResult(final_norm, spec))
    return network, spec


def _translated(module: Any, native: list[Any], logits_width: int, kv_bits: int | None) -> Network:
    cache_template = [translate_cache(cache, kv_bits) for cache in checks.flatten(native)]
    bundles = tuple(len(cache.caches) if type(cache) is CacheList else 0 for cache in native)
    return Network(module, cache_template, logits_width, False, bundles=bundles)


def _checked(
    module: Any, native: list[Any], expected: mx.array, kv_bits: int | None
) -> tuple[Network, int | None]:
    """Use the engine's caches, and batches, each only if it gives this model's own results.

    Also returns the final norm's place among the candidates.
    """
    mx.eval(expected)
    try:
        network = _translated(module, native, expected.size, None)
        final_norm = checks.find_final_norm(network, expected)
        checks.check_fresh_state(network)
    except Exception as error:
        log.info("this architecture runs one row per pass, without drafts or cached prefixes: %s", error)
        if kv_bits:
            raise ValueError(
                "kv_bits cannot be used: this architecture keeps a cache of its own kind"
            ) from None
        cache_template: list[LayerCache] = [OpaqueCache(cache) for cache in make_prompt_cache(module)]
        return Network(module, cache_template, expected.size, False), None
    try:
        # Such a layer may choose keys by their slots, and only once a context is longer than any probe.
        if any(sum(type(part) is KVCache for part in checks.flatten([cache])) > 1 for cache in native):
            raise TypeError("a layer has several attention caches")
        checks.check_batching(network, expected)
        network.can_batch = True
    except Exception as error:
        log.info("this architecture runs one row per pass: %s", str(error).partition("\n")[0])
    if kv_bits:
        try:
            network.cache_template = [translate_cache(cache, kv_bits) for cache in checks.flatten(native)]
            mx.eval(network.prefill([checks.TOKENS], network.scratch_cache(0).stacks[0]))
        except Exception as error:
            # mlx-lm refuses with the first, and a device that lacks a kernel with the second.
            worded = isinstance(error, ValueError | RuntimeError)
            cause = error if worded else "its attention reads no quantized cache"
            raise ValueError(f"kv_bits cannot be used with this architecture: {cause}") from None
    network.can_undo = checks.can_undo(network)
    return network, final_norm


def translate_cache(cache: Any, kv_bits: int | None) -> LayerCache:
    kind = type(cache)  # a subclass may behave differently
    if kind is ArraysCache and all(isinstance(part, mx.array) for part in cache.cache):
        return RecurrentState(cache.cache)
    if kind in (KVCache, RotatingKVCache, ChunkedKVCache) and cache.keys is not None:
        like = [cache.keys[:, :, :1], cache.values[:, :, :1]]
        if kind is KVCache:
            return QuantizedAttention(like, kv_bits) if kv_bits else FullAttention(like)
        if kind is ChunkedKVCache:
            return ChunkedAttention(like)
        if not cache.keep:
            return SlidingAttention(like, cache.max_size)
    raise TypeError(f"it uses a {kind.__name__}")
