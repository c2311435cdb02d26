"""Gives a model its drafters, whatever their kinds.

One that the owner named must work, or the model does not load. One that was only found must work and leave
the model a useful context, or it is left out with a warning.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ....protocol.checkpoint import read_json
from ....protocol.commands import Load
from ....protocol.drafters import drafter_kind, drafter_weights, own_head_files, stamp_drafter, why_mismatched
from ....protocol.stamps import Stamps
from ...plan.budget import SHORTEST_CONTEXT, context_for
from ...plan.footprint import Footprint, capacity_for
from ...plan.spec import DrafterSpec, ModelSpec
from ..checks import PASSES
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


@dataclass
class Drafted:
    """A network, and the drafters that it has been given so far."""

    network: Network
    spec: ModelSpec
    drafters: list[Drafter] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stamps: Stamps = field(default_factory=Stamps)  # of the drafters' files, as they were read


def cache_templates(network: Network, drafters: list[Drafter]) -> list[list[LayerCache]]:
    return [network.cache_template, *(each.network.cache_template for each in drafters if each.network)]


def add_drafters(network: Network, spec: ModelSpec, settings: Load) -> Drafted:
    model, folder = Drafted(network, spec), Path(settings.folder)
    if not settings.speculation or not (network.abilities.can_undo or settings.draft_folder):
        return model
    config = read_json(folder / "config.json")

    def add(source: Path, build: Callable[[Network], Drafter | None], named: bool) -> None:
        try:
            if not network.abilities.can_undo:
                raise ValueError(f"the cache of {folder} cannot undo a rejected draft")
            stamps = stamp_drafter(source)
            if drafter := build(model.network):
                _add(model, drafter, stamps, spec, None if named else settings)
        except Exception as error:
            # A mismatch of weights lists every tensor, one on each line.
            cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
            if named:
                raise ValueError(f"the drafter {source} cannot be used: {cause}") from None
            model.warnings.append(f"the drafter in {source} is not used: {cause}")
            log.warning("%s", model.warnings[-1])

    def from_folder(source: Path, target: Network) -> Drafter | None:
        if not (source / "config.json").exists():
            raise ValueError("it has no config.json")
        own = read_json(source / "config.json")
        if (kind := drafter_kind(own)) in {each.name for each in model.drafters}:
            return None
        if reason := why_mismatched(own, config):
            raise ValueError(reason)
        match kind:
            case "mtp":
                return Mtp(target, drafter_weights(source), config)
            case "assistant":
                return Assistant(target, source)
            case "dflash":
                return DFlash(target, source)
            case _:
                return DraftModel(target, source, settings)

    if settings.draft_folder:
        add(source := Path(settings.draft_folder), partial(from_folder, source), named=True)
        return model
    if settings.mtp_path:
        source = Path(settings.mtp_path)
        add(source, lambda target: Mtp(target, drafter_weights(source), config), named=True)
    elif files := own_head_files(folder):
        add(folder, lambda target: Mtp(target, files, config), named=False)
    for source in map(Path, settings.found_drafters):
        add(source, partial(from_folder, source), named=False)
    return model


def _add(model: Drafted, drafter: Drafter, stamps: Stamps, bare: ModelSpec, limits: Load | None) -> None:
    """Changes `model` only if all goes well. A head's weights are read only once they are known to fit."""
    spec = model.spec
    network = model.network.with_observer(drafter) if isinstance(drafter, Head) else model.network
    footprint = drafter.footprint_with(spec.footprint)
    if limits:
        _check_fit(footprint, bare, limits)
    for _, weight in tree_flatten(drafter.module.parameters()):
        mx.eval(weight)  # one at a time, as each may be quantized from a larger one
    stamps.check()
    _try_out(network, [*model.drafters, drafter])
    share = nbytes(drafter.weights_read()) / bare.footprint.weight_bytes
    added = DrafterSpec(drafter.name, share, bool(drafter.network), drafter.block, drafter.max_depth)
    abilities = (drafter.network or network).abilities
    spec = replace(spec, can_batch=spec.can_batch and abilities.can_batch)
    spec = replace(spec, can_group=spec.can_group and abilities.can_group)
    model.spec = replace(spec, footprint=footprint, drafters=(*spec.drafters, added))
    model.network = network
    model.drafters.append(drafter)
    model.stamps += stamps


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
    """Have the newest drafter make two drafts, so that a fault shows now and not in a request."""
    cache, drafter = BatchCache.restore(cache_templates(network, drafters), 0, capacity_for(0)), drafters[-1]

    def pick(logits: mx.array) -> Any:
        if logits.shape[2] != network.logits_width:
            raise ValueError("its logits do not suit this model")
        if mx.isnan(logits).any():
            raise ValueError("its logits are not numbers, as happens when float16 overflows")
        return mx.argmax(logits, axis=-1)

    if not drafter.network:
        network.prefill(PASSES[1:2], cache.stacks[0])
    drafter.draft(PASSES[2:], min(2, drafter.max_depth), cache, pick)
