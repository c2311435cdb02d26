"""From a `Load` command to everything that the engine runs."""

import hashlib
import json
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_model

from ...protocol.cache_folder import FORMAT_VERSION
from ...protocol.commands import Load
from .. import device
from ..cache.layer import Layer
from ..frontend import same_vocabulary
from ..plan.spec import DrafterSpec, ModelSpec
from . import mtp, probe
from .measure import measure, nbytes
from .network import Network


@dataclass(frozen=True)
class Model:
    network: Network
    draft: Network | None
    spec: ModelSpec
    identity: str  # equal only where cached arrays are interchangeable

    @property
    def blueprints(self) -> list[list[Layer]]:
        return [network.blueprint for network in (self.network, self.draft) if network]


def load(settings: Load) -> Model:
    folder = Path(settings.folder)
    network, config = _load_network(folder, settings)
    files = [folder / "config.json", *sorted(folder.glob("model*.safetensors"))]
    head = draft = None
    if settings.speculation and network.can_undo and not settings.draft_folder:
        sidecar = Path(settings.mtp_path) if settings.mtp_path else None
        if head := mtp.load_head(network.module, folder, sidecar):
            network = mtp.MtpNetwork.around(network, head)
            files += mtp.head_files(folder, sidecar)
    spec = measure(network, config, head.parameters() if head else ())
    weights = spec.footprint.weight_bytes
    if head:
        # A step of the head also reads the output layer, which is as large as the embeddings.
        read = nbytes([head.parameters(), network.module.model.embed_tokens.parameters()])
        spec = replace(spec, drafters=(DrafterSpec("mtp", read / weights),))
    elif settings.speculation and settings.draft_folder:
        draft_folder = Path(settings.draft_folder)
        draft, draft_config = _load_draft(draft_folder, network, settings)
        files += [draft_folder / "config.json", *sorted(draft_folder.glob("model*.safetensors"))]
        footprint = measure(draft, draft_config).footprint
        spec = replace(
            spec,
            footprint=spec.footprint + footprint,
            can_batch=network.can_batch and draft.can_batch,
            drafters=(DrafterSpec("draft_model", footprint.weight_bytes / weights, has_cache=True),),
        )
    mx.clear_cache()
    return Model(network, draft, spec, _identity(files, network, settings))


def _load_network(folder: Path, settings: Load) -> tuple[Network, dict[str, Any]]:
    module, config = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code)
    device.use_fastest_dtype(module)
    mx.eval(module.parameters())
    return probe.build_network(module, settings.kv_bits), config | (config.get("text_config") or {})


def _load_draft(folder: Path, target: Network, settings: Load) -> tuple[Network, dict[str, Any]]:
    if not same_vocabulary(Path(settings.folder), folder):
        raise ValueError(f"the draft model {folder} has another vocabulary than {settings.folder}")
    draft, config = _load_network(folder, settings)
    if not (target.can_undo and draft.can_undo):
        name = folder if target.can_undo else settings.folder
        raise ValueError(f"a draft model cannot be used: the cache of {name} cannot undo a rejected draft")
    return draft, config


def _identity(files: list[Path], network: Network, settings: Load) -> str:
    # Any write to a file changes its ctime, which no program can set. Hashing the weights would take seconds.
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
    dtypes = [str(array.dtype) for layer in network.blueprint for array in layer.arrays()]
    facts = [FORMAT_VERSION, version("mlx-lm"), stamps, dtypes, settings.kv_bits]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
