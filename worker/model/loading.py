"""From a `Load` command to everything that the engine runs."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from ...protocol.cache_folder import FORMAT_VERSION, write_warnings
from ...protocol.checkpoint import model_files, read_json
from ...protocol.commands import Load
from ...protocol.model_config import declared_context, needs_mlx_vlm, text_config
from ...protocol.stamps import Stamps
from ..plan.spec import ModelSpec
from . import device
from .attention import entry
from .attention.timings import Timings
from .drafters.drafter import Drafter
from .drafters.kinds import add_drafters, cache_templates
from .hooks import attention, images, text_model, vlm
from .hooks.apply import apply_hooks
from .hooks.guard import optional, recording_losses
from .kv.layer import LayerCache
from .lora.library import Adapters
from .network import Network
from .probe import build_network
from .probe_store import ProbeStore


@dataclass(frozen=True)
class Model:
    network: Network
    drafters: list[Drafter]
    spec: ModelSpec
    identity: str  # equal only where cached arrays are interchangeable
    adapters: Adapters
    warnings: list[str]  # of speed-ups that it goes without, and drafters that were found and are not used
    timings: Timings

    @property
    def cache_templates(self) -> list[list[LayerCache]]:
        return cache_templates(self.network, self.drafters)


def load(settings: Load, on_reading: Callable[[], None] = lambda: None) -> Model:
    """`on_reading` is called as the weights start to be read, which leaves the GIL free."""
    folder = Path(settings.folder)
    with recording_losses() as losses:
        module, config = load_lazily(folder, settings)
        store = ProbeStore(folder, settings)
        on_reading()
        network, spec = build_network(apply_hooks(module, settings.part), config, settings.kv_bits, store)
    if config.get("vision_config") and not network.parts.from_mlx_vlm:
        network.image_refusal = images.refusal(network.parts, is_qwen="qwen" in config["model_type"])
    warnings = [f"it runs without {name}: {cause}" for name, cause in losses.items()]
    network, spec, drafters = add_drafters(network, spec, settings, warnings, _load_draft_model)
    adapters = Adapters(network, settings.adapters)
    mx.clear_cache()
    if settings.checks_folder:
        write_warnings(Path(settings.checks_folder), folder, warnings)
    identity = _identity(network, drafters, settings)
    return Model(network, drafters, adapters.counted_in(spec), identity, adapters, warnings, store.timings())


def load_lazily(folder: Path, settings: Load) -> tuple[Any, dict[str, Any]]:
    """A language model whose weights are not read yet, and its `text_config`."""
    if needs_mlx_vlm(read_json(folder / "config.json")):
        if settings.split or settings.part:
            raise ValueError("its architecture comes from mlx-vlm, whose models run on one Mac")
        module, config = vlm.load_model(folder)
    else:
        with optional("the choice among forms of attention"):
            attention.take_over(entry.attention)
        module, config = text_model.load(folder, settings.trust_remote_code)
    device.use_fastest_dtype(module, settings.dtype)
    if settings.context and not declared_context(config):
        config["model_max_length"] = settings.context
    return module, text_config(config)


def _load_draft_model(folder: Path, settings: Load) -> tuple[Network, ModelSpec]:
    module, config = load_lazily(folder, settings)
    return build_network(apply_hooks(module, None), config, settings.kv_bits, ProbeStore(folder, settings))


def _identity(network: Network, drafters: list[Drafter], settings: Load) -> str:
    folder = Path(settings.folder)
    own = Stamps.of(folder / name for name in model_files(folder).network)
    stamps = sum((drafter.stamps for drafter in drafters), own)
    dtypes = [str(array.dtype) for layer in network.cache_template for array in layer.arrays()]
    facts = [FORMAT_VERSION, version("mlx-lm"), stamps.version, dtypes, settings.kv_bits, settings.dtype]
    if network.parts.from_mlx_vlm:
        facts.append(version("mlx-vlm"))
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
