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
from ..cache.layer import Layer
from ..cache.opaque import OpaqueCache
from ..cache.recurrent import RecurrentState, make_mixers_replayable
from . import checks
from .network import Network
from .verdicts import Verdict, VerdictFile

log = logging.getLogger(__name__)


def build_network(module: Any, kv_bits: int | None, verdicts: VerdictFile) -> Network:
    """Use the engine's caches, and batches, each only if it gives this model's own results."""
    make_mixers_replayable(module)
    native = make_prompt_cache(module)
    module(mx.array([checks.TOKENS[:-1]]), cache=native)
    expected = module(mx.array([checks.TOKENS[-1:]]), cache=native)[0, -1].astype(mx.float32)
    bundles = [cache.caches if type(cache) is CacheList else () for cache in native]
    flat, sizes = checks.flatten(native), tuple(map(len, bundles))
    if verdict := verdicts.read():  # then only shapes are needed, and nothing above is computed
        norm = None if verdict.final_norm is None else checks.norm_candidates(module)[verdict.final_norm]
        blueprint = [translate_cache(cache, kv_bits) for cache in flat]
        return Network(
            module, blueprint, expected.size, verdict.can_undo, can_batch=True, bundles=sizes, final_norm=norm
        )
    mx.eval(expected)
    try:
        blueprint = [translate_cache(cache, None) for cache in flat]
        network = Network(module, blueprint, expected.size, False, bundles=sizes)
        final_norm = checks.find_final_norm(network, expected)
        checks.check_fresh_state(network)
    except Exception as error:
        log.info("this architecture runs one row per pass, without drafts or cached prefixes: %s", error)
        if kv_bits:
            raise ValueError(
                "kv_bits cannot be used: this architecture keeps a cache of its own kind"
            ) from None
        return Network(
            module, [OpaqueCache(cache) for cache in make_prompt_cache(module)], expected.size, False
        )
    try:
        # Such a layer may choose keys by their slots, and only once a context is longer than any probe.
        if any(sum(type(part) is KVCache for part in bundle) > 1 for bundle in bundles):
            raise TypeError("a layer has several attention caches")
        checks.check_batching(network, expected)
        network.can_batch = True
    except Exception as error:
        log.info("this architecture runs one row per pass: %s", str(error).partition("\n")[0])
    if kv_bits:
        try:
            network.blueprint = [translate_cache(cache, kv_bits) for cache in flat]
            mx.eval(network.read([checks.TOKENS], network.scratch_cache(0).stacks[0]))
        except Exception as error:
            raise ValueError(f"kv_bits cannot be used with this architecture: {error}") from None
    network.can_undo = checks.can_undo(network)
    if network.can_batch:
        verdicts.write(Verdict(final_norm, network.can_undo))
    return network


def translate_cache(cache: Any, kv_bits: int | None) -> Layer:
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
