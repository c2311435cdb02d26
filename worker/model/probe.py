"""Runs a model to learn its caches and what the engine may do with it, so it needs no table of families."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

from ..plan.spec import ModelSpec
from . import checks
from .hooks import caches
from .hooks.guard import optional
from .hooks.miniature import miniature
from .hooks.parts import ModelParts
from .measure import measure
from .network import Abilities, Network, opaque_network
from .probe_store import ProbeResult, ProbeStore

_Found = TypeVar("_Found")
_NEED_ENGINE_CACHES = "shared passes, and drafts from a network"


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
        network = opaque_network(parts, width, _on_miniature(parts, _check_opaque))
    spec = measure(network, config)
    # A failure may be chance, and its cause belongs in the log of every load, so it is not remembered.
    if abilities and all(abilities._replace(can_group=True)):
        store.write(ProbeResult(abilities, spec))
    return network, spec


def _network(
    parts: ModelParts, native: list[Any], width: int, abilities: Abilities, kv_bits: int | None = None
) -> Network:
    template = [caches.translate(each, kv_bits) for each in caches.flatten(native)]
    return Network(parts, template, width, abilities, bundles=tuple(map(caches.bundle_size, native)))


def _probe(parts: ModelParts, native: list[Any], width: int) -> Abilities | None:
    """`None` if the model needs its own caches."""
    with optional(_NEED_ENGINE_CACHES):
        # At their real sizes, the caches refuse a model whose masks do not fit them.
        real = _network(parts, native, width, Abilities())
        real.run(mx.array([[1]]), real.scratch_cache(0).stacks[0].open(1), None)
        return _on_miniature(parts, _check)
    return None


def _on_miniature(parts: ModelParts, check: Callable[[ModelParts], _Found]) -> _Found:
    with optional("an exact check of its caches"), miniature(parts):
        return check(parts)
    return check(parts)


def _check(parts: ModelParts) -> Abilities | None:
    expected, native = checks.native_logits(parts.module)
    mx.eval(expected)
    with optional(_NEED_ENGINE_CACHES):
        network = _network(parts, native, expected.shape[-1], Abilities())
        checks.check_alone(network, expected)
        checks.check_fresh_state(network)
        passes = partial(_passes, network, expected)
        can_undo = passes(checks.check_undo, "drafts in a batch or from a network, and padded prompts")
        can_batch = passes(checks.check_batching, "shared passes")
        return Abilities(
            checks.find_final_norm(network, expected),
            can_batch,
            can_undo,
            can_undo or passes(checks.check_rewind, "drafts"),
            can_save=True,
            can_group=can_batch and checks.can_group(network, expected),
        )
    return None


def _check_opaque(parts: ModelParts) -> Abilities:
    mx.eval(expected := checks.native_logits(parts.module)[0])
    network = opaque_network(parts, expected.shape[-1], Abilities())
    return Abilities(
        checks.find_final_norm(network, expected),
        can_rewind=_passes(network, expected, checks.check_rewind, "drafts"),
        can_save=_passes(network, expected, checks.check_snapshot, "cached prefixes"),
    )


def _passes(network: Network, expected: mx.array, check: Callable[..., None], speed_up: str) -> bool:
    with optional(speed_up):
        check(network, expected)
        return True
    return False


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
