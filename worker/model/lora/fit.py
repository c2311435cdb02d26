"""Finds the layer that each of an adapter's updates belongs to, and checks that it fits."""

from enum import Enum, auto
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..hooks.experts import check_sort_order
from ..hooks.parts import is_expert_block, is_expert_projection, plain_weight, weight_shape
from .experts import scaled_updates
from .layouts import AdapterWeights, LayerUpdate

# transformers and mlx-lm each nest layers under some of these names.
_WRAPPERS = ("model", "language_model", "text_model", "mixer")


class Use(Enum):
    LINEAR = auto()
    LOOKUP = auto()
    OUTPUT = auto()  # an embedding, where it serves as the output layer
    EXPERTS = auto()


class Fitted(NamedTuple):
    layer: Any
    use: Use
    down: mx.array
    up: mx.array
    gain: mx.array | None = None  # DoRA multiplies each output by one plus this


def fit(adapter: AdapterWeights, module: nn.Module) -> list[Fitted]:
    layers, fitted = {_short(path): layer for path, layer in module.named_modules()}, []
    tables = (layer for path, layer in layers.items() if path.endswith(("embed_tokens", "wte")))
    layers.setdefault("lm_head", next(tables, None))
    for path, update in scaled_updates(adapter, lambda path: layers.get(_short(path))).items():
        parts = [part for part in (update.down, update.up, update.magnitude) if part is not None]
        if not all(mx.isfinite(part).all() for part in parts):
            raise ValueError(f"{path} holds values that are not finite: its training diverged")
        if (layer := layers.get(_short(path))) is not None:
            fitted.append(
                each := _fit(path, update, layer, owner=layers.get(_short(path).rpartition(".")[0]))
            )
            if each.use is Use.LOOKUP and adapter.ties_embeddings:
                fitted.append(Fitted(layer, Use.OUTPUT, update.up, update.down))
        # Training on text leaves a vision tower's updates at zero, and the model need not have the tower.
        elif update.up.any():
            raise ValueError(f"it changes {path}, and the language model has no such layer")
    if not fitted:
        raise ValueError("it changes no layer of this model")
    return fitted


def _fit(path: str, update: LayerUpdate, layer: Any, owner: Any) -> Fitted:
    if isinstance(layer, nn.Linear | nn.QuantizedLinear):
        use = Use.LINEAR
    elif isinstance(layer, nn.Embedding | nn.QuantizedEmbedding):
        use = Use.OUTPUT if _short(path) == "lm_head" else Use.LOOKUP
    elif is_expert_projection(layer) and is_expert_block(owner):
        check_sort_order(owner)
        use = Use.EXPERTS
    else:
        raise ValueError(f"it changes {path}, a {type(layer).__name__}, which cannot take an adapter")
    shape = weight_shape(layer)[::-1] if use is Use.LOOKUP else weight_shape(layer)
    if (own := (*update.down.shape[:-2], update.up.shape[-1], update.down.shape[-1])) != shape:
        raise ValueError(f"it was made for another model: its {path} is {own}, and this one's is {shape}")
    if update.magnitude is None:
        return Fitted(layer, use, update.down, update.up)
    if use is not Use.LINEAR or update.magnitude.size != shape[0]:
        raise ValueError(f"it applies DoRA to {path}, and only a linear layer's outputs can take it")
    norms = mx.linalg.norm(plain_weight(layer) + update.up.T @ update.down, axis=1)
    gain = mx.where(norms > 0, update.magnitude.reshape(-1) / norms - 1, 0)
    mx.eval(gain)  # so that only one layer is ever held at full size
    return Fitted(layer, use, update.down, update.up, gain)


def _short(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)
