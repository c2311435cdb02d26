"""Tensors for the modules that mlxd builds itself, such as drafters' heads and vision towers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import infer_quant_config

Weights = dict[str, mx.array]


def read_weights(files: Iterable[Path]) -> Weights:
    """Nothing is read until a tensor is evaluated."""
    weights: Weights = {}
    for file in files:
        tensors: Any = mx.load(file)
        weights |= tensors
    return weights


def quantize_like(module: nn.Module, weights: Weights) -> None:
    """Takes each layer's quantization from the shapes of its tensors."""
    nn.quantize(
        module,
        class_predicate=lambda path, layer: (
            f"{path}.scales" in weights and infer_quant_config(path, layer, weights)
        ),
    )
