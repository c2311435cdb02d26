"""Finds the layer that each of an adapter's updates belongs to, and checks that it fits."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..hooks.experts import check_sort_order
from ..hooks.parts import is_expert_block, is_expert_projection, weight_shape
from .experts import scaled_updates
from .layouts import AdapterWeights, LayerUpdate

# transformers and mlx-lm each nest layers under some of these names.
_WRAPPERS = ("model", "language_model", "text_model", "mixer")
_LINEAR, _EMBEDDING = (nn.Linear, nn.QuantizedLinear), (nn.Embedding, nn.QuantizedEmbedding)


class Use(Enum):
    LINEAR = auto()  # also an embedding, where it serves as the output layer
    LOOKUP = auto()
    EXPERTS = auto()


@dataclass(frozen=True)
class Fitted:
    layer: Any
    use: Use
    down: mx.array
    up: mx.array
    gain: mx.array | None = None  # DoRA multiplies each output by one plus this


class Targets:
    """The layers of a model, by the paths that an adapter may know them under."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = {_short(path): layer for path, layer in module.named_modules()}
        tables = (layer for path, layer in self._layers.items() if path.endswith(("embed_tokens", "wte")))
        self._tied = None if "lm_head" in self._layers else next(tables, None)

    def fit(self, adapter: AdapterWeights) -> list[Fitted]:
        fitted = []
        for path, update in scaled_updates(adapter, lambda path: self._layers.get(_short(path))).items():
            parts = [part for part in (update.down, update.up, update.magnitude) if part is not None]
            if not all(mx.isfinite(part).all() for part in parts):
                raise ValueError(f"{path} holds values that are not finite: its training diverged")
            # Training on text leaves a vision tower's updates at zero, and the model need not have the tower.
            if _short(path) in self._layers or update.up.any():
                fitted += self._fit(path, update, adapter.ties_embeddings)
        if not fitted:
            raise ValueError("it changes no layer of this model")
        return fitted

    def _fit(self, path: str, update: LayerUpdate, ties_embeddings: bool) -> list[Fitted]:
        is_head = _short(path) == "lm_head" and self._tied is not None
        layer: Any = self._tied if is_head else self._layers.get(_short(path))
        if layer is None:
            raise ValueError(f"it changes {path}, and the language model has no such layer")
        owner = self._layers.get(_short(path).rpartition(".")[0])
        is_experts = is_expert_projection(layer) and is_expert_block(owner)
        if not (is_experts or isinstance(layer, _LINEAR + _EMBEDDING)):
            raise ValueError(f"it changes {path}, a {type(layer).__name__}, which cannot take an adapter")
        if is_experts:
            check_sort_order(owner)
        is_lookup = isinstance(layer, _EMBEDDING) and not is_head
        *experts, outputs, inputs = weight_shape(layer)
        shape = (*experts, inputs, outputs) if is_lookup else (*experts, outputs, inputs)
        if (own := (*update.down.shape[:-2], update.up.shape[-1], update.down.shape[-1])) != shape:
            raise ValueError(f"it was made for another model: its {path} is {own}, and this one's is {shape}")
        if update.magnitude is not None:
            if not isinstance(layer, _LINEAR) or update.magnitude.size != outputs:
                raise ValueError(f"it applies DoRA to {path}, and only a linear layer's outputs can take it")
            return [Fitted(layer, Use.LINEAR, update.down, update.up, _gain(layer, update, update.magnitude))]
        use = Use.EXPERTS if is_experts else Use.LOOKUP if is_lookup else Use.LINEAR
        as_head = [Fitted(layer, Use.LINEAR, update.up, update.down)] if is_lookup and ties_embeddings else []
        return [Fitted(layer, use, update.down, update.up), *as_head]


def _short(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _gain(layer: Any, update: LayerUpdate, magnitude: mx.array) -> mx.array:
    weight = layer.weight
    if "scales" in layer:
        weight = mx.dequantize(
            weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits, layer.mode
        )
    norms = mx.linalg.norm(weight + update.up.T @ update.down, axis=1)
    gain = mx.where(norms > 0, magnitude.reshape(-1) / norms - 1, 0)
    mx.eval(gain)  # so that only one layer is ever held at full size
    return gain
