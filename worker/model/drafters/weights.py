"""Fills a head's module from its files. Nothing is read until the weights are evaluated."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import infer_quant_config

Weights = dict[str, mx.array]


def weight_files(source: Path) -> list[Path]:
    return sorted(source.glob("*.safetensors")) if source.is_dir() else [source]


def read_weights(files: Iterable[Path]) -> Weights:
    weights: Weights = {}
    for file in files:
        tensors: Any = mx.load(file)
        weights |= tensors
    return weights


def fill(module: nn.Module, weights: Weights, dtype: mx.Dtype) -> None:
    """Takes each layer's quantization from its tensors. Raises if one is missing, spare or misshapen."""
    nn.quantize(
        module,
        class_predicate=lambda path, layer: (
            f"{path}.scales" in weights and infer_quant_config(path, layer, weights)
        ),
    )
    module.load_weights([(name, _cast(name, weight, dtype)) for name, weight in weights.items()])
    module.eval()


def _cast(name: str, weight: mx.array, dtype: mx.Dtype) -> mx.array:
    # A router's bias holds differences that 16 bits would round away.
    if not mx.issubdtype(weight.dtype, mx.floating) or name.endswith("e_score_correction_bias"):
        return weight
    return weight.astype(dtype)
