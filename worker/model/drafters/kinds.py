"""Gives a model its drafters, whatever their kinds.

One that the owner named must work, or the model does not load. One that was only found must work and leave
the model a useful context, or it is left out with a warning.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from ....protocol.checkpoint import read_json
from ....protocol.commands import Load
from ....protocol.drafters import drafter_kind, drafter_weights, own_head_files, stamp_drafter, why_mismatched
from ...plan.budget import SHORTEST_CONTEXT, context_for
from ...plan.footprint import Footprint, capacity_for
from ...plan.spec import DrafterSpec, ModelSpec
from ...text.prompt.checkpoint import same_vocabulary
from ..checks import PASSES
from ..hooks.guard import cause_of
from ..kv.batch import BatchCache
from ..kv.layer import LayerCache
from ..measure import nbytes
from ..network import Network
from .assistant import Assistant
from .dflash import DFlash
from .draft_model import DraftModel
from .drafter import Drafter
from .head import Head
from .mtp import Mtp

log = logging.getLogger(__name__)

# The memory of a drafter that was only found may not cut the context below 32k tokens, and below 128k it must
# leave three quarters of the context.
_SHORT_CONTEXT, _AMPLE_CONTEXT, _SHARE_KEPT = 32768, 131072, 0.75

LoadNetwork = Callable[[Path, Load], tuple[Network, ModelSpec]]


class _Source(NamedTuple):
    path: Path
    named: bool = False  # by the owner
    is_head: bool = False  # an MTP head's bare weights, with no config of their own


def cache_templates(network: Network, drafters: list[Drafter]) -> list[list[LayerCache]]:
    return [network.cache_template, *(each.network.cache_template for each in drafters if each.network)]


def add_drafters(
    network: Network, bare: ModelSpec, settings: Load, warnings: list[str], load_network: LoadNetwork
) -> tuple[Network, ModelSpec, list[Drafter]]:
    """The network and its spec with their drafters, one of each kind. Those left out go to `warnings`."""
    spec, drafters = bare, []
    if not settings.speculation or not (network.abilities.can_undo or settings.draft_folder):
        return network, spec, drafters
    for source in _sources(settings):
        try:
            stamps = stamp_drafter(source.path)
            kind = "mtp" if source.is_head else drafter_kind(read_json(source.path / "config.json"))
            if kind in {each.name for each in drafters}:
                continue
            drafter = _build(source, kind, network, settings, load_network)
            drafter.stamps, larger = stamps, _spec_with(drafter, spec, bare)
            if not source.named:
                _check_fit(larger.footprint, bare, settings)
            observed = network.with_observer(drafter) if isinstance(drafter, Head) else network
            _try_out(observed, [*drafters, drafter])
            network, spec, drafters = observed, larger, [*drafters, drafter]
        except Exception as error:
            if source.named:
                raise ValueError(f"the drafter {source.path} cannot be used: {cause_of(error)}") from None
            warnings.append(f"the drafter in {source.path} is not used: {cause_of(error)}")
            log.warning("%s", warnings[-1])
    return network, spec, drafters


def _sources(settings: Load) -> list[_Source]:
    if settings.draft_folder:
        return [_Source(Path(settings.draft_folder), named=True)]
    found = [_Source(Path(each)) for each in settings.found_drafters]
    if settings.mtp_path or own_head_files(Path(settings.folder)):
        path = Path(settings.mtp_path or settings.folder)
        return [_Source(path, named=bool(settings.mtp_path), is_head=True), *found]
    return found


def _build(source: _Source, kind: str | None, target: Network, settings: Load, load: LoadNetwork) -> Drafter:
    """A head's weights are not read yet, so one that does not fit takes no memory."""
    path, folder = source.path, Path(settings.folder)
    config = read_json(folder / "config.json")
    if not target.abilities.can_undo:
        raise ValueError(f"the cache of {folder} cannot undo a rejected draft")
    if source.is_head:
        return Mtp(target, drafter_weights(path) if source.named else own_head_files(folder), config)
    if not (path / "config.json").exists():
        raise ValueError("it has no config.json")
    if reason := why_mismatched(read_json(path / "config.json"), config):
        raise ValueError(reason)
    match kind:
        case "mtp":
            return Mtp(target, drafter_weights(path), config)
        case "assistant":
            return Assistant(target, path)
        case "dflash":
            return DFlash(target, path)
    if not same_vocabulary(folder, path, settings.trust_remote_code):
        raise ValueError(f"it has another vocabulary than {folder}")
    return DraftModel(target, *load(path, settings))


def _spec_with(drafter: Drafter, spec: ModelSpec, bare: ModelSpec) -> ModelSpec:
    share = nbytes(drafter.weights_read()) / bare.footprint.weight_bytes
    added = DrafterSpec(drafter.name, share, bool(drafter.network), drafter.block, drafter.max_depth)
    if drafter.network:
        own = drafter.network.abilities
        spec = replace(
            spec, can_batch=spec.can_batch and own.can_batch, can_group=spec.can_group and own.can_group
        )
    return replace(spec, footprint=drafter.footprint_with(spec.footprint), drafters=(*spec.drafters, added))


def _check_fit(footprint: Footprint, bare: ModelSpec, settings: Load) -> None:
    if ceiling := settings.memory_ceiling or settings.memory_budget:
        longest = min(bare.context, settings.context or bare.context)
        before, after = (context_for(each, ceiling, longest) for each in (bare.footprint, footprint))
        protected = min(before, _SHORT_CONTEXT), min(_SHARE_KEPT * before, _AMPLE_CONTEXT)
        if after < max(*protected, min(longest, SHORTEST_CONTEXT)):
            raise ValueError(
                f"the memory that it takes would cut the context from {before:,} to {after:,} tokens. "
                "Name it as draft_model to use it anyway"
            )


def _try_out(network: Network, drafters: list[Drafter]) -> None:
    """Read the newest drafter's weights and make two drafts, so a fault shows now and not in a request."""
    cache, drafter = BatchCache.restore(cache_templates(network, drafters), 0, capacity_for(0)), drafters[-1]
    for _, weight in tree_flatten(drafter.module.parameters()):
        mx.eval(weight)  # one at a time, as each may be quantized from a larger one
    drafter.stamps.check()

    def pick(logits: mx.array) -> mx.array:
        if logits.shape[2] != network.logits_width:
            raise ValueError("its logits do not suit this model")
        if mx.isnan(logits).any():
            raise ValueError("its logits are not numbers, as happens when float16 overflows")
        return mx.argmax(logits, axis=-1)

    if not drafter.network:
        network.prefill(PASSES[1:2], cache.stacks[0])
    drafter.draft(PASSES[2:], min(2, drafter.max_depth), cache, pick)
