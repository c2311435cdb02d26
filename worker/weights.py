"""Tensors for the modules that mlxd builds itself, such as drafters' heads and vision towers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx

Weights = dict[str, mx.array]


def read_weights(files: Iterable[Path]) -> Weights:
    """Nothing is read until a tensor is evaluated."""
    weights: Weights = {}
    for file in files:
        tensors: Any = mx.load(file)
        weights |= tensors
    return weights
