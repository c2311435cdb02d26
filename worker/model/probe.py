"""Runs a model to learn its caches and what the engine may do with it, so it needs no table of families."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..plan.spec import ModelSpec
from . import checks
from .hooks import caches
from .hooks.guard import optional
from .hooks.miniature import miniature
from .hooks.parts import ModelParts
from .measure import measure
from .network import Abilities, Network, opaque_network
from .probe_store import ProbeStore

_NEED_ENGINE_CACHES = "shared passes, and drafts from a network"


class _Probe:
    """A model as it is at this moment, which may be a miniature, and its results with its own caches."""

    def __init__(self, parts: ModelParts) -> None:
        self._parts, self._native = parts, caches.native_caches(parts.module)
        # The logits are lazy. Making a network takes only their shape, and those of the caches.
        self.expected = mx.stack(
            [parts.module(mx.array([each]), cache=self._native)[0, -1] for each in checks.PASSES]
        )

    def network(self, abilities: Abilities, kv_bits: int | None = None) -> Network:
        template = [caches.translate(each, kv_bits) for each in caches.flatten(self._native)]
        bundles = list(map(caches.bundle_size, self._native))
        return Network(self._parts, template, self.expected.shape[-1], abilities, bundles)

    def with_engine_caches(self) -> Abilities | None:
        """`None` if the model needs its own caches."""
        mx.eval(self.expected)
        with optional(_NEED_ENGINE_CACHES):
            network = self.network(Abilities())
            checks.check_alone(network, self.expected)
            can_undo = self._passes(
                checks.check_undo, network, "drafts in a batch or from a network, and padded prompts"
            )
            can_batch = self._passes(checks.check_batching, network, "shared passes")
            return Abilities(
                checks.find_final_norm(network, self.expected),
                can_batch,
                can_undo,
                can_rewind=can_undo or self._passes(checks.check_rewind, network, "drafts"),
                can_save=True,
                can_group=can_batch and checks.can_group(network, self.expected),
            )

    def with_own_caches(self) -> Abilities:
        mx.eval(self.expected)
        network = opaque_network(self._parts, self.expected.shape[-1], Abilities())
        return Abilities(
            checks.find_final_norm(network, self.expected),
            can_rewind=self._passes(checks.check_rewind, network, "drafts"),
            can_save=self._passes(checks.check_snapshot, network, "cached prefixes"),
        )

    def _passes(self, check: Callable[[Network, mx.array], None], network: Network, speed_up: str) -> bool:
        with optional(speed_up):
            check(network, self.expected)
            return True
        return False


def build_network(
    parts: ModelParts, config: dict[str, Any], kv_bits: int | None, store: ProbeStore
) -> tuple[Network, ModelSpec]:
    real = _Probe(parts)
    if remembered := store.read():
        abilities, spec = remembered
        return real.network(abilities, kv_bits), spec
    abilities = None
    with optional(_NEED_ENGINE_CACHES):
        # At their real sizes, the caches refuse a model whose masks do not fit them.
        network = real.network(Abilities())
        network.run(mx.array([[1]]), network.scratch_cache(0).stacks[0].open(1), None)
        abilities = _on_miniature(parts, _Probe.with_engine_caches)
    if abilities:
        network = _quantized(real, abilities, kv_bits) if kv_bits else real.network(abilities)
    elif kv_bits:
        raise ValueError("kv_bits cannot be used: this architecture keeps a cache of its own kind")
    else:
        network = opaque_network(parts, real.expected.shape[-1], _on_miniature(parts, _Probe.with_own_caches))
    spec = measure(network, config)
    # A failure may be chance, and its cause belongs in the log of every load, so it is not remembered.
    if abilities and all(abilities._replace(can_group=True)):
        store.write(abilities, spec)
    return network, spec


def _on_miniature(parts: ModelParts, check: Callable[[_Probe], Any]) -> Any:
    with optional("an exact check of its caches"), miniature(parts):
        return check(_Probe(parts))
    return check(_Probe(parts))


def _quantized(real: _Probe, abilities: Abilities, bits: int) -> Network:
    try:
        network = real.network(abilities, bits)
        mx.eval(network.prefill(checks.PASSES[1:2], network.scratch_cache(0).stacks[0]))
    except Exception as error:
        # mlx-lm refuses with the first, and a device that lacks a kernel with the second.
        worded = isinstance(error, ValueError | RuntimeError)
        cause = error if worded else "its attention reads no quantized cache"
        raise ValueError(f"kv_bits cannot be used with this architecture: {cause}") from None
    return network
