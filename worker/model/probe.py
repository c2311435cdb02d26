"""Runs a model to learn its caches and what the engine may do with it, so it needs no table of families."""

from typing import Any

import mlx.core as mx

from ..plan.spec import ModelSpec
from . import checks
from .hooks import caches
from .hooks.guard import optional
from .hooks.miniature import miniature
from .hooks.parts import ModelParts
from .kv.layer import LayerCache
from .kv.opaque import OpaqueCache
from .measure import measure
from .network import Abilities, Network
from .probe_store import ProbeResult, ProbeStore


def build_network(
    parts: ModelParts, config: dict[str, Any], kv_bits: int | None, store: ProbeStore
) -> tuple[Network, ModelSpec]:
    logits, native = checks.native_logits(parts.module)  # only their shapes are used, so nothing is computed
    width = logits.shape[-1]
    if result := store.read():
        return _network(parts, native, width, result.abilities, kv_bits), result.spec
    if abilities := _probe(parts, native, width):
        network = _network(parts, native, width, abilities)
        if kv_bits:
            network = _with_quantized_caches(network, native, kv_bits)
    elif kv_bits:
        raise ValueError("kv_bits cannot be used: this architecture keeps a cache of its own kind")
    else:
        template: list[LayerCache] = [OpaqueCache(each) for each in caches.native_caches(parts.module)]
        network = Network(parts, template, width, Abilities())
    spec = measure(network, config)
    # A failure may be chance, and its cause belongs in the log of every load, so it is not remembered.
    if abilities and all(abilities):
        store.write(ProbeResult(abilities, spec))
    return network, spec


def _network(
    parts: ModelParts, native: list[Any], width: int, abilities: Abilities, kv_bits: int | None = None
) -> Network:
    template = [caches.translate(each, kv_bits) for each in caches.flatten(native)]
    return Network(parts, template, width, abilities, bundles=tuple(map(caches.bundle_size, native)))


def _probe(parts: ModelParts, native: list[Any], width: int) -> Abilities | None:
    """`None` if the model needs mlx-lm's own caches."""
    with optional("shared passes, drafts and cached prefixes"):
        # At their real sizes, the caches refuse a model whose masks do not fit them.
        real = _network(parts, native, width, Abilities())
        real.run(mx.array([[1]]), real.scratch_cache(0).stacks[0].open(1), None)
        with optional("an exact check of its caches"), miniature(parts):
            return _check(parts)
        return _check(parts)
    return None


def _check(parts: ModelParts) -> Abilities | None:
    expected, native = checks.native_logits(parts.module)
    mx.eval(expected)
    with optional("shared passes, drafts and cached prefixes"):
        network = _network(parts, native, expected.shape[-1], Abilities())
        checks.check_alone(network, expected)
        checks.check_fresh_state(network)
        final_norm, can_batch, can_undo = None, False, False
        with optional("skipping a prompt's logits, and drafters that read hidden states"):
            final_norm = checks.find_final_norm(network, expected)
        with optional("shared passes"):
            checks.check_batching(network, expected)
            if any(map(caches.has_indexer, native)):
                raise ValueError("the memory that its sparse attention takes in a batch is not counted")
            can_batch = True
        with optional("drafts, and shared passes over prompts of unlike length"):
            checks.check_undo(network, expected)
            can_undo = True
        return Abilities(final_norm, can_batch, can_undo)
    return None


def _with_quantized_caches(network: Network, native: list[Any], bits: int) -> Network:
    try:
        network = _network(network.parts, native, network.logits_width, network.abilities, bits)
        mx.eval(network.prefill(checks.PASSES[1:2], network.scratch_cache(0).stacks[0]))
    except Exception as error:
        # mlx-lm refuses with the first, and a device that lacks a kernel with the second.
        worded = isinstance(error, ValueError | RuntimeError)
        cause = error if worded else "its attention reads no quantized cache"
        raise ValueError(f"kv_bits cannot be used with this architecture: {cause}") from None
    return network
