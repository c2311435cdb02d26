"""Which drafters a model gets, and of what kind each one is."""

from dataclasses import replace
from pathlib import Path

from ....protocol.commands import Load
from ...plan.spec import DrafterSpec, ModelSpec
from ..measure import nbytes
from ..network import Network
from . import mtp
from .draft_model import DraftModel
from .drafter import Drafter
from .head import Head


def load_drafters(network: Network, settings: Load) -> tuple[Network, list[Drafter]]:
    """Also returns the network with its heads on it."""
    if not settings.speculation:
        return network, []
    if settings.draft_folder:
        try:
            if not network.can_undo:
                raise ValueError(f"the cache of {settings.folder} cannot undo a rejected draft")
            return network, [DraftModel(network, Path(settings.draft_folder), settings)]
        except ValueError as error:
            raise ValueError(f"the drafter {settings.draft_folder} cannot be used: {error}") from None
    folder, sidecar = Path(settings.folder), Path(settings.mtp_path) if settings.mtp_path else None
    if network.can_undo and (module := mtp.load_head(network.module, folder, sidecar)):
        head = mtp.Mtp(network, module, mtp.head_files(folder, sidecar))
        return network.carrying(head), [head]
    return network, []


def with_drafters(spec: ModelSpec, drafters: list[Drafter]) -> ModelSpec:
    """`spec` was measured with the heads' layers in the stack, and lacks only their weights."""
    footprint, can_batch, specs = spec.footprint, spec.can_batch, []
    for drafter in drafters:
        if isinstance(drafter, DraftModel):
            footprint += drafter.footprint
            can_batch &= bool(drafter.network and drafter.network.can_batch)
        elif isinstance(drafter, Head):
            weights = footprint.weight_bytes + nbytes(drafter.module.parameters())
            footprint = replace(footprint, weight_bytes=weights)
        share = nbytes(drafter.weights_read()) / spec.footprint.weight_bytes
        specs.append(
            DrafterSpec(drafter.name, share, bool(drafter.network), drafter.block, drafter.max_depth)
        )
    return replace(spec, footprint=footprint, can_batch=can_batch, drafters=tuple(specs))
