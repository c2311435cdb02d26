"""What a network's caches and passes take, measured by running a few tokens."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ...protocol.model_config import UNDECLARED_CONTEXT, declared_context
from ..plan.footprint import NARROW_WIDTH, OPAQUE_STEP, Footprint
from ..plan.spec import ModelSpec
from .attention.entry import describe
from .attention.forms import FORMS, Call, forms_for
from .hooks.latent import absorbed_width
from .hooks.miniature import INDEXER_HEADS, SMALL_LIMIT, WINDOW, largest_size, small_limits
from .hooks.replace import replaced
from .kv.attention import FullAttention
from .kv.batch import Stack
from .kv.layer import Pass
from .network import Network, opaque_network

_MEASURED_WIDTH = 16
_KERNEL_WIDTH, _KERNEL_CONTEXT = 64, 1024  # a chunk that is not narrow
# An opaque cache is measured on each side of the lengths at which it may pool its tokens or grow its buffers.
# The first and the last are one step of growth apart.
_OPAQUE_LENGTHS = (1 + _MEASURED_WIDTH, 127, 128, OPAQUE_STEP + 1, 1 + _MEASURED_WIDTH + OPAQUE_STEP)
_DIGITS = 64  # bytes by which a layer's description may grow, as the numbers in it get longer
_SCORE_COPIES = 3  # unfused attention holds raw, masked and normalized scores
_MARGIN = 1.5  # on a measured peak, as the device may start a layer before it has freed the last


def measure(network: Network, config: dict[str, Any]) -> ModelSpec:
    stack = network.scratch_cache(_MEASURED_WIDTH).stacks[0]
    began = time.perf_counter()
    mx.eval(logits := network.prefill([[1]], stack), stack.arrays())
    pass_seconds = time.perf_counter() - began
    chunk_bytes = _peak(lambda: (network.prefill([[1] * _MEASURED_WIDTH], stack), stack.arrays()))

    attention = [layer for layer in network.cache_template if isinstance(layer, FullAttention)]
    full = [layer for layer in attention if not layer.window]
    token_bytes = [layer.token_bytes for layer in full]
    state_bytes = nbytes([layer.arrays() for layer in network.cache_template])
    windows = tuple((layer.window, layer.token_bytes) for layer in attention if layer.window)
    if network.opaque:
        token_bytes, windows, state_bytes = _opaque_sizes(network, stack)

    heads, expanded = _heads(config), _expanded_width(config)
    if attention and network.abilities.can_batch and not expanded:
        layer = max(full or attention, key=lambda layer: layer.key_width)
        wide, narrow = (score_bytes(layer, heads, width) for width in (_KERNEL_WIDTH, NARROW_WIDTH))
    else:  # its attention is its own, or latent, and builds scores whatever the device could fuse
        wide = narrow = _SCORE_COPIES * heads * logits.itemsize if token_bytes else 0
    # An indexer scores every key in float32, and the mask that it makes may differ for each head.
    if index_heads := largest_size(network.module, INDEXER_HEADS):
        wide, narrow = (each + _SCORE_COPIES * 4 * index_heads + heads for each in (wide, narrow))
    footprint = Footprint(
        weight_bytes=nbytes(network.module.parameters()),
        token_bytes=sum(token_bytes),
        largest_layer_token_bytes=max(token_bytes, default=0),
        windows=windows,
        state_bytes=state_bytes,
        arrays=len(stack.arrays()),
        vocabulary_size=network.logits_width,
        # The measured peak also held new state and logits, which a footprint counts apart.
        activation_bytes=int(2 * max(chunk_bytes - state_bytes, chunk_bytes / 4)) // _MEASURED_WIDTH,
        score_bytes=wide,
        narrow_score_bytes=narrow,
        expansion_bytes=heads * expanded * logits.itemsize,
        dequantized_bytes=int(_MARGIN * max((layer.dequantized_bytes for layer in full), default=0)),
        absorbed_width=absorbed_width(network.parts),
        opaque=network.opaque,
    )
    return ModelSpec(
        footprint,
        declared_context(config) or UNDECLARED_CONTEXT,
        pass_seconds,
        attention_share=4 * heads * sum(layer.key_width for layer in full) / footprint.weight_bytes,
        can_batch=network.abilities.can_batch,
        can_group=network.abilities.can_group,
        can_undo=network.abilities.can_undo,
        can_select=network.abilities.final_norm is not None,
        can_rewind=network.abilities.can_rewind,
        can_save=network.abilities.can_save,
    )


def _opaque_sizes(network: Network, stack: Stack) -> tuple[list[int], tuple[tuple[int, int], ...], int]:
    """Each layer's bytes per token, its window, and all the rest: an upper bound on the size of a snapshot.

    With small windows, all growth is growth that never ends. `stack`, which has real windows and the first of
    the lengths, is then larger by what a window takes.
    """
    sizes: list[list[int]] = []
    with replaced(*small_limits(network.module)):
        small = opaque_network(network.parts, network.logits_width, network.abilities)
        growing = small.scratch_cache(0).stacks[0]
        for length in _OPAQUE_LENGTHS:
            small.prefill([[1] * (length - growing.lengths[0])], growing)
            sizes.append(_snapshot_sizes(small, growing))
    token_bytes = [
        math.ceil((last - first) / OPAQUE_STEP) for first, last in zip(sizes[0], sizes[-1], strict=True)
    ]
    rest = max(sum(each) - at * sum(token_bytes) for each, at in zip(sizes, _OPAQUE_LENGTHS, strict=True))
    window = largest_size(network.module, WINDOW)
    held = max(1, min(window, _OPAQUE_LENGTHS[0]) - SMALL_LIMIT)
    wider = (real - shrunk for real, shrunk in zip(_snapshot_sizes(network, stack), sizes[0], strict=True))
    windows = tuple((window + 1, math.ceil(more / held)) for more in wider if more > _DIGITS)
    return token_bytes, windows, rest + _DIGITS * len(stack.layers)


def _snapshot_sizes(network: Network, stack: Stack) -> list[int]:
    return [
        nbytes(each.snapshot(0, 0) if network.abilities.can_save else each.arrays()) for each in stack.layers
    ]


def score_bytes(like: FullAttention, heads: int, width: int) -> int:
    """Run every form that may be chosen on this layer's shapes, as a device fuses only some shapes."""
    layer = like.blank()
    layer.restore([], [], 0, _KERNEL_CONTEXT)
    context = layer.arrays()[0].shape[2]
    keys, values = layer.open(Pass([context - width], width)).keys_and_values()
    key_heads, dtype = layer.arrays()[0].shape[1], layer.arrays()[-1].dtype
    queries = mx.zeros((1, max(heads - heads % key_heads, key_heads), width, layer.key_width), dtype)
    mx.eval(queries, keys, values)
    call = describe(Call(queries, keys, values, 1.0, layer.make_mask(width)), layer)
    peaks = []
    for name in forms_for(call):
        apart = 2 * queries.nbytes + (name == "dequantized") * like.dequantized_bytes * context
        peaks.append(_peak(partial(FORMS[name], call)) - apart)
    return int(_MARGIN * max(0, *peaks)) // (width * context)


def _peak(compute: Callable[[], Any]) -> int:
    mx.synchronize()
    mx.reset_peak_memory()
    resident = mx.get_active_memory()
    mx.eval(compute())
    return max(0, mx.get_peak_memory() - resident)


def _heads(config: dict[str, Any]) -> int:
    heads = config.get("num_attention_heads") or config.get("n_head") or config.get("n_heads") or 32
    return max(heads) if isinstance(heads, list) else heads


def _expanded_width(config: dict[str, Any]) -> int:
    """What latent attention makes of one cached token, for each head, in a pass that is not absorbed."""
    if not config.get("kv_lora_rank"):
        return 0
    return (config.get("qk_nope_head_dim") or 128) + (config.get("v_head_dim") or 128)


def nbytes(tree: Any) -> int:
    return sum(array.nbytes for _, array in tree_flatten(tree) if isinstance(array, mx.array))
