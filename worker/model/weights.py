"""Tensors for the modules that mlxd builds itself, such as drafters' heads and vision towers."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

Weights = dict[str, mx.array]
# Patterns in a checkpoint's names and what they become, applied in order. `None` drops a tensor, and `+`
# splits a fused matrix into equal parts, as in `q_proj+k_proj+v_proj`.
Renames = Mapping[str, str | None]
_FUSED = re.compile(r"\w+(\+\w+)+")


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


def renamed(weights: Weights, renames: Renames) -> Weights:
    for pattern, new in renames.items():
        if new is None:
            weights = {name: weight for name, weight in weights.items() if not re.search(pattern, name)}
        else:
            weights = {re.sub(pattern, new, name): weight for name, weight in weights.items()}
    for fused in filter(None, map(_FUSED.search, list(weights))):
        parts = fused[0].split("+")
        for part, rows in zip(parts, mx.split(weights.pop(fused.string), len(parts)), strict=True):
            weights[fused.string.replace(fused[0], part)] = rows
    return weights
