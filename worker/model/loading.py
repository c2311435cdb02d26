"""From a `Load` command to everything that the engine runs."""

import hashlib
import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_model

from ...protocol.checkpoint import declared_context
from ...protocol.commands import Load
from .. import device
from ..cache.attention import FullAttention
from ..cache.entry_file import FORMAT_VERSION
from ..cache.footprint import Footprint
from ..cache.layer import Layer
from ..frontend import same_vocabulary
from . import mtp, probe
from .network import Network

_UNDECLARED_CONTEXT = 32768


@dataclass(frozen=True)
class Model:
    network: Network
    draft: Network | None
    can_batch: bool  # whether rows may share a pass
    footprint: Footprint
    context: int
    pass_seconds: float  # of the smallest pass
    attention_share: float  # what a token of context adds to a token's cost, as a fraction
    identity: str  # equal only where cached arrays are interchangeable

    @property
    def networks(self) -> list[Network]:
        return [self.network, self.draft] if self.draft else [self.network]

    @property
    def blueprints(self) -> list[list[Layer]]:
        return [network.blueprint for network in self.networks]


def load(settings: Load) -> Model:
    folder = Path(settings.folder)
    network, config = _load_network(folder, settings)
    files = [folder / "config.json", *sorted(folder.glob("model*.safetensors"))]
    head = draft = None
    if settings.speculation and settings.draft_folder:
        draft_folder = Path(settings.draft_folder)
        draft, draft_config = _load_draft(draft_folder, network, settings)
        files += [draft_folder / "config.json", *sorted(draft_folder.glob("model*.safetensors"))]
        draft_footprint, _ = probe.measure(draft, _heads(draft_config))
    else:
        draft_footprint = None
    can_batch = network.can_batch and (draft is None or draft.can_batch)
    if settings.speculation and network.can_undo and not draft:
        sidecar = Path(settings.mtp_path) if settings.mtp_path else None
        if head := mtp.load_head(network.module, folder, sidecar):
            network = mtp.MtpNetwork.around(network, head)
            files += mtp.head_files(folder, sidecar)

    footprint, pass_seconds = probe.measure(network, _heads(config), head.parameters() if head else ())
    attention = [layer for layer in network.blueprint if isinstance(layer, FullAttention)]
    widths = [layer.key_width for layer in attention if not layer.window]
    attention_share = 4 * _heads(config) * sum(widths) / footprint.weight_bytes
    mx.clear_cache()
    return Model(
        network,
        draft,
        can_batch,
        footprint + draft_footprint if draft_footprint else footprint,
        declared_context(config) or _UNDECLARED_CONTEXT,
        pass_seconds,
        attention_share,
        _identity(files, network, settings),
    )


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


def _heads(config: dict[str, Any]) -> int:
    heads = config.get("num_attention_heads") or config.get("n_head") or config.get("n_heads") or 32
    return max(heads) if isinstance(heads, list) else heads


def _identity(files: list[Path], network: Network, settings: Load) -> str:
    # Any write to a file changes its ctime, which no program can set. Hashing the weights would take seconds.
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
    dtypes = [str(array.dtype) for layer in network.blueprint for array in layer.arrays()]
    facts = [FORMAT_VERSION, version("mlx-lm"), stamps, dtypes, settings.kv_bits]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
