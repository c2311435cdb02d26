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
        try:
            tensors: Any = mx.load(file)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{file} is damaged or incomplete: {error}") from None
        weights |= tensors
    return weights
