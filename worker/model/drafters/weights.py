"""Fills a head's module from its files. Nothing is read until the weights are evaluated."""

import mlx.core as mx
import mlx.nn as nn

from ..hooks.loader import quantize_like
from ..weights import Weights

_GROUP_SIZE, _FEWEST_BITS = 64, 4
_ROUTERS = ("gate", "centroids")  # small, and a rounded choice there changes all that follows


def fill(module: nn.Module, weights: Weights, dtype: mx.Dtype, model: nn.Module) -> None:
    """Raises if a tensor is missing, spare or misshapen.

    A head in 16 bits is quantized as its `model` is. It is read for every draft, so would cost up to four
    times as much, and its rounding cannot change a reply.
    """
    quantize_like(module, weights)
    module.load_weights([(name, _cast(name, weight, dtype)) for name, weight in weights.items()])
    if (bits := _bits(model)) and not _bits(module):
        nn.quantize(module, _GROUP_SIZE, max(min(bits), _FEWEST_BITS), class_predicate=_worth_quantizing)
    module.eval()


def _bits(module: nn.Module) -> set[int]:
    return {layer.bits for layer in module.modules() if "scales" in layer}


def _worth_quantizing(path: str, layer: nn.Module) -> bool:
    able = hasattr(layer, "to_quantized") and layer["weight"].shape[-1] % _GROUP_SIZE == 0
    return able and not path.endswith(_ROUTERS)


def _cast(name: str, weight: mx.array, dtype: mx.Dtype) -> mx.array:
    # A router's bias holds differences that 16 bits would round away.
    if not mx.issubdtype(weight.dtype, mx.floating) or name.endswith("e_score_correction_bias"):
        return weight
    return weight.astype(dtype)
