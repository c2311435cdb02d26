"""Learn a model's caches and costs by running it, so that no table of architectures is needed."""

import logging
import time
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from ..cache.attention import FullAttention, QuantizedAttention, SlidingAttention
from ..cache.batch import Batch
from ..cache.footprint import Footprint
from ..cache.layer import Layer
from ..cache.opaque import OpaqueCache
from ..cache.recurrent import RecurrentState, ReplayableMixer
from .network import Network

log = logging.getLogger(__name__)

_TOKENS = [11, 23, 5, 17]
_MEASURED_WIDTH = 16
_OPAQUE_GROWTH = 256  # mlx-lm's caches grow in steps of this many tokens
_SCORE_COPIES = 3  # unfused attention holds raw, masked and normalized scores
_LOGITS_COPIES = 8  # the logits chain's intermediate arrays, in float32


def build_network(module: Any, kv_bits: int | None) -> Network:
    """Use the batched caches if they give this model's own results, and its own caches if not."""
    _make_mixers_replayable(module)
    native = make_prompt_cache(module)
    module(mx.array([_TOKENS[:-1]]), cache=native)
    expected = module(mx.array([_TOKENS[-1:]]), cache=native)[0, -1].astype(mx.float32)
    mx.eval(expected)
    try:
        network = Network(module, [_translate(cache, None) for cache in native], expected.size, False)
        _check_batching(network, expected)
    except Exception as error:
        log.info("this architecture runs one row per pass, without drafts or cached prefixes: %s", error)
        if kv_bits:
            raise ValueError(
                "kv_bits cannot be used: this architecture keeps a cache of its own kind"
            ) from None
        return Network(
            module, [OpaqueCache(cache) for cache in make_prompt_cache(module)], expected.size, False
        )
    if kv_bits:
        try:
            network.blueprint = [_translate(cache, kv_bits) for cache in native]
            mx.eval(network.read([_TOKENS], network.scratch_batch(0).stacks[0]))
        except Exception as error:
            raise ValueError(f"kv_bits cannot be used with this architecture: {error}") from None
    network.can_undo = _can_undo(network)
    return network


def _make_mixers_replayable(module: Any) -> None:
    for layer in module.layers:
        if "GatedDeltaNet" in type(mixer := layer.get("linear_attn")).__name__:
            layer.linear_attn = ReplayableMixer(mixer)


def _translate(cache: Any, kv_bits: int | None) -> Layer:
    kind = type(cache)  # a subclass may behave differently
    if kind is ArraysCache and all(isinstance(part, mx.array) for part in cache.cache):
        return RecurrentState(cache.cache)
    if kind in (KVCache, RotatingKVCache) and cache.keys is not None:
        like = [cache.keys[:, :, :1], cache.values[:, :, :1]]
        if kind is KVCache:
            return QuantizedAttention(like, kv_bits) if kv_bits else FullAttention(like)
        if not cache.keep:
            return SlidingAttention(like, cache.max_size)
    raise TypeError(f"it uses a {kind.__name__}")


def _check_batching(network: Network, expected: mx.array) -> None:
    short, long = network.scratch_batch(0), network.scratch_batch(0)
    network.read([_TOKENS[:-1]], short.stacks[0])
    network.read([_TOKENS * 2], long.stacks[0])
    both = Batch.of_rows([(long, [0]), (short, [0])])
    logits = network.read([[1], _TOKENS[-1:]], both.stacks[0])[1, -1]
    error = mx.linalg.norm(logits.astype(mx.float32) - expected) / mx.linalg.norm(expected)
    if not error < (1e-3 if logits.dtype == mx.float32 else 0.2):
        raise ValueError("its results change in a batch")


def _can_undo(network: Network) -> bool:
    stack = network.scratch_batch(0).stacks[0]
    network.forward(mx.array([_TOKENS]), stack, tentative=True)
    return all(layer.replay for layer in stack.layers if isinstance(layer, RecurrentState))


def measure(network: Network, heads: int, extra_weights: Any = ()) -> tuple[Footprint, float]:
    """The network's use of memory, and the seconds that its smallest pass takes."""
    stack = network.scratch_batch(_MEASURED_WIDTH).stacks[0]
    began = time.perf_counter()
    mx.eval(logits := network.read([[1]], stack), stack.arrays())
    pass_seconds, first_bytes = time.perf_counter() - began, _nbytes(stack.arrays())

    mx.synchronize()
    mx.reset_peak_memory()
    resident = mx.get_active_memory()
    network.read([[1] * _MEASURED_WIDTH], stack)
    mx.eval(stack.arrays())
    activation_bytes = max(0, mx.get_peak_memory() - resident) // _MEASURED_WIDTH

    attention = [layer for layer in network.blueprint if isinstance(layer, FullAttention)]
    full = [layer.token_bytes for layer in attention if not layer.window]
    state_bytes = _nbytes([layer.arrays() for layer in network.blueprint])
    if network.opaque:
        network.read([[1] * (_OPAQUE_GROWTH - _MEASURED_WIDTH)], stack)
        full, state_bytes = [(_nbytes(stack.arrays()) - first_bytes) // _OPAQUE_GROWTH], first_bytes
    footprint = Footprint(
        weight_bytes=_nbytes([network.module.parameters(), extra_weights]),
        token_bytes=sum(full),
        largest_layer_token_bytes=max(full, default=0) // (len(stack.layers) if network.opaque else 1),
        windows=tuple((layer.window, layer.token_bytes) for layer in attention if layer.window),
        state_bytes=state_bytes,
        activation_bytes=activation_bytes + sum(full),
        score_bytes=_SCORE_COPIES * heads * logits.itemsize if full else 0,
        logits_bytes=_LOGITS_COPIES * 4 * network.logits_width,
    )
    return footprint, pass_seconds


def _nbytes(tree: Any) -> int:
    return sum(array.nbytes for _, array in tree_flatten(tree) if isinstance(array, mx.array))
