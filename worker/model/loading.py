"""From a `Load` command to everything that the engine runs."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from ...protocol.cache_folder import FORMAT_VERSION, write_warnings
from ...protocol.checkpoint import model_files
from ...protocol.commands import Load
from ...protocol.stamps import Stamps
from ..plan.spec import ModelSpec
from .attention.timings import Timings
from .checkpoint import load_network
from .drafters.drafter import Drafter
from .drafters.kinds import add_drafters, cache_templates
from .hooks.guard import recording_losses
from .kv.layer import LayerCache
from .lora.library import Adapters
from .network import Network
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
    folder = Path(settings.folder)
    with recording_losses() as losses:
        loaded = load_network(folder, settings, settings.part, on_reading)
    drafted = add_drafters(*loaded, settings)
    network, drafters = drafted.network, drafted.drafters
    stamps = Stamps.of(folder / name for name in model_files(folder).network) + drafted.stamps
    adapters = Adapters(network, settings.adapters)
    spec = adapters.counted_in(drafted.spec)
    mx.clear_cache()
    warnings = [f"it runs without {name}: {cause}" for name, cause in losses.items()] + drafted.warnings
    if settings.checks_folder:
        write_warnings(Path(settings.checks_folder), folder, warnings)
    identity, timings = _identity(stamps, network, settings), ProbeStore(folder, settings).timings()
    return Model(network, drafters, spec, identity, adapters, warnings, timings)


def _identity(stamps: Stamps, network: Network, settings: Load) -> str:
    dtypes = [str(array.dtype) for layer in network.cache_template for array in layer.arrays()]
    facts = [FORMAT_VERSION, version("mlx-lm"), stamps.version, dtypes, settings.kv_bits, settings.dtype]
    if network.parts.from_mlx_vlm:
        facts.append(version("mlx-vlm"))
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
