"""From a checkpoint's folder to a network that has passed its checks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...protocol.checkpoint import read_json, shard_paths
from ...protocol.commands import Load
from ...protocol.model_config import declared_context, needs_mlx_vlm, text_config
from ...protocol.split import Part
from ..plan.spec import ModelSpec
from . import device, probe
from .attention import entry
from .hooks import attention, images, vlm
from .hooks.apply import apply_hooks
from .hooks.guard import optional
from .hooks.loader import load_model
from .hooks.text_model import loader_options
from .network import Network
from .probe_store import ProbeStore


def load_lazily(folder: Path, settings: Load) -> tuple[Any, dict[str, Any]]:
    """Also returns its `text_config`."""
    if needs_mlx_vlm(read_json(folder / "config.json")):
        if settings.split or settings.part:
            raise ValueError("its architecture comes from mlx-vlm, whose models run on one Mac")
        module, config = vlm.load_model(folder, shard_paths(folder))
    else:
        with optional("the choice among forms of attention"):
            attention.take_over(entry.attention)
        trust = settings.trust_remote_code
        module, config = load_model(
            folder, shard_paths(folder), trust_remote_code=trust, **loader_options(folder)
        )
    device.use_fastest_dtype(module, settings.dtype)
    if settings.context and not declared_context(config):
        config["model_max_length"] = settings.context
    return module, text_config(config)


def load_network(
    folder: Path, settings: Load, part: Part | None = None, on_reading: Callable[[], None] = lambda: None
) -> tuple[Network, ModelSpec]:
    """`on_reading` is called as the weights start to be read, which leaves the GIL free."""
    module, config = load_lazily(folder, settings)
    store = ProbeStore(folder, settings)
    on_reading()
    network, spec = probe.build_network(apply_hooks(module, part), config, settings.kv_bits, store)
    if config.get("vision_config") and not network.parts.from_mlx_vlm:
        network.image_refusal = images.refusal(network.parts, is_qwen="qwen" in config["model_type"])
    return network, spec
