"""Fills a head's module from its files. Nothing is read until the weights are evaluated."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from ...weights import Weights, quantize_like


def weight_files(source: Path) -> list[Path]:
    return sorted(source.glob("*.safetensors")) if source.is_dir() else [source]


def fill(module: nn.Module, weights: Weights, dtype: mx.Dtype) -> None:
    """Raises if a tensor is missing, spare or misshapen."""
    quantize_like(module, weights)
    module.load_weights([(name, _cast(name, weight, dtype)) for name, weight in weights.items()])
    module.eval()


def _cast(name: str, weight: mx.array, dtype: mx.Dtype) -> mx.array:
    # A router's bias holds differences that 16 bits would round away.
    if not mx.issubdtype(weight.dtype, mx.floating) or name.endswith("e_score_correction_bias"):
        return weight
    return weight.astype(dtype)
