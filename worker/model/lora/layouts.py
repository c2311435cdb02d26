"""Reads an adapter's folder, as mlx-lm, mlx-vlm or PEFT saved it. An unused tensor is an error."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from ....protocol.adapter import MLX_WEIGHTS, adapter_files
from ....protocol.checkpoint import read_json
from ..weights import read_weights

_MLX_TENSOR = re.compile(r"(.+)\.(lora_a|lora_b|m|A|B)")  # A and B are mlx-vlm's names
_PEFT_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|base_layer)"
    r"(?:\.default)?(?:\.weight|\.bias)?"
)
_ROLES = {
    **dict.fromkeys(("lora_a", "A", "lora_A", "lora_embedding_A"), "a"),
    **dict.fromkeys(("lora_b", "B", "lora_B", "lora_embedding_B"), "b"),
    **dict.fromkeys(("m", "lora_magnitude_vector"), "magnitude"),
}
# Each makes PEFT compute something else from tensors that look the same.
_PEFT_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("use_bdlora", "use_qalora"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_MERGE = "Merge it into the model, and serve the result"


@dataclass(frozen=True)
class LayerUpdate:
    """What an adapter does to one layer. The layer's weight gains `scale * up.T @ down`."""

    down: mx.array  # [rank, inputs], or for experts [experts, rank, inputs]
    up: mx.array  # [rank, outputs] likewise
    magnitude: mx.array | None = None  # DoRA's: the norm that each row of the new weight is given


@dataclass(frozen=True)
class AdapterWeights:
    updates: dict[str, LayerUpdate]  # by the layer's path
    scale: Callable[[str, int], float]  # from a layer's path and its update's rank
    # mlx-lm changes both uses of an embedding that is also the output layer. PEFT names each on its own.
    ties_embeddings: bool
    digest: bytes


def read_adapter(folder: Path) -> AdapterWeights:
    config_file, weights_file = adapter_files(folder)
    config, is_mlx = read_json(config_file), weights_file.name == MLX_WEIGHTS
    scale = _mlx_scale(config) if is_mlx else _peft_scale(config)
    updates = {}
    for path, parts in _by_layer(weights_file, _MLX_TENSOR if is_mlx else _PEFT_TENSOR).items():
        a, b = parts.get("a"), parts.get("b")
        if a is None or b is None or not 2 <= a.ndim == b.ndim <= 3:
            raise ValueError(f"{path} lacks one of its two matrices")
        down, up = (a.T, b) if is_mlx and a.ndim == 2 else (a, b.swapaxes(-1, -2))
        if down.shape[:-1] != up.shape[:-1] or not down.size:
            raise ValueError(f"the matrices of {path} have no rank in common: {a.shape} and {b.shape}")
        updates[path] = LayerUpdate(down, up, parts.get("magnitude"))
    with weights_file.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(config_file.read_bytes())).digest()
    return AdapterWeights(updates, scale, is_mlx, digest)


def _by_layer(file: Path, pattern: re.Pattern[str]) -> dict[str, dict[str, mx.array]]:
    tensors = read_weights([file])
    mx.eval(tensors)  # now, while the caller watches the file for changes
    layers: dict[str, dict[str, mx.array]] = defaultdict(dict)
    for name, tensor in sorted(tensors.items()):
        if not (match := pattern.fullmatch(name)) or (match[2] in _ROLES and name.endswith(".bias")):
            raise ValueError(f"it replaces {name}, which is more than LoRA does. {_MERGE}")
        if match[2] in _ROLES:  # PEFT also saves a copy of a frozen embedding, as `base_layer`
            layers[match[1]][_ROLES[match[2]]] = tensor.astype(mx.float32)
    if not layers:
        raise ValueError(f"{file.name} holds no LoRA matrices")
    return layers


def _mlx_scale(config: dict[str, Any]) -> Callable[[str, int], float]:
    if (kind := config.get("fine_tune_type", "lora")) not in ("lora", "dora"):
        raise ValueError(f"its fine_tune_type is {kind!r}, not LoRA or DoRA. {_MERGE}")
    if "lora_parameters" not in config and "alpha" in config:
        raise ValueError(
            "it was saved by mlx-vlm, whose early releases scale an update by alpha and later ones by "
            "alpha / rank, and its files do not say which. "
            'Add "lora_parameters": {"scale": NUMBER} to its adapter_config.json'
        )
    scale = _number((config.get("lora_parameters") or {}).get("scale"), "lora_parameters.scale")
    return lambda path, rank: scale


def _peft_scale(config: dict[str, Any]) -> Callable[[str, int], float]:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"its peft_type is {kind!r}, not 'LORA'. {_MERGE}")
    if variant := next(filter(config.get, _PEFT_VARIANTS), None):
        raise ValueError(f"it sets {variant}, which is not supported. {_MERGE}")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise ValueError(f"it was trained on a model that init_lora_weights={start!r} had changed. {_MERGE}")
    usual, patterns = _number(config.get("lora_alpha"), "lora_alpha"), config.get("alpha_pattern") or {}

    def scale(path: str, rank: int) -> float:
        alphas = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", path))
        alpha = _number(next(alphas, usual), "alpha_pattern")
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    return scale


def _number(value: object, key: str) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"its config gives no number for {key}")
    return value
