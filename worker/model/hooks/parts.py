"""Where the parts of an mlx-lm model are. They are found by their shape, as each family has its own names."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import mlx.core as mx

# The ends of the class names of mlx-lm's recurrent mixers that take a mask.
_MIXERS = ("GatedDeltaNet", "DeltaAttention", "Mamba2Mixer", "Mamba2Block", "FalconH1Mixer", "ShortConv")


class ModelParts:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.text = getattr(module, "language_model", module)  # without a multimodal wrapper
        self.has_experts = any(map(is_expert_projection, module.modules()))
        self.from_mlx_vlm = any(kind.__module__.startswith("mlx_vlm.") for kind in type(module).__mro__)

    @cached_property
    def decoder(self) -> Any:
        """The module that holds the embeddings, the layers and the final norm."""
        for each in self.module.modules():
            if _tables(each) and (
                "layers" in each or any(isinstance(child, list) for child in each.values())
            ):
                return each
        raise ValueError("it has no embeddings and layers that mlxd can tell apart")

    @property
    def layers(self) -> list[Any]:
        """In a pipeline, those of the other ranks are `None`."""
        return self.decoder["layers"]

    @cached_property
    def embeddings_name(self) -> str:
        return _tables(self.decoder)[0]

    @property
    def embeddings(self) -> Any:
        return self.decoder[self.embeddings_name]

    @property
    def output_layer(self) -> Any:
        return self.text.get("lm_head", self.embeddings)

    def norm_names(self) -> list[str]:
        """The decoder's norms, the last one first. A check finds which of them is the final norm."""
        children = reversed(self.decoder.items())
        # Qwen3.8-Flash-Next ends with a mixer of its residual streams, which holds the norm.
        return [name for name, child in children if is_norm(child) or name == "hyper_connection_mixer"]

    def mixers(self) -> list[Any]:
        children = (child for layer in self.module.layers for child in layer.values())
        return [child for child in children if type(child).__name__.endswith(_MIXERS)]

    def places(self) -> Iterator[tuple[Any, str | int, Any]]:
        """Every child of every module, as its owner, its key there, and itself."""
        for module in self.module.modules():
            for key, child in list(module.items()):
                yield module, key, child
                if isinstance(child, list):
                    yield from ((child, index, each) for index, each in enumerate(child))


def _tables(module: Any) -> list[str]:
    return [name for name, child in module.items() if hasattr(child, "as_linear")]


def is_norm(module: Any) -> bool:
    return "norm" in type(module).__name__.lower()


def is_expert_projection(layer: Any) -> bool:
    """Whether it holds one projection of all of a block's experts, as mlx-lm's `SwitchLinear` does."""
    return hasattr(layer, "num_experts") and "weight" in layer and layer.weight.ndim == 3


def is_expert_block(module: Any) -> bool:
    """Whether it takes `(x, indices)`, and sorts a wide pass's tokens by expert before its projections."""
    return type(module).__name__ in ("SwitchGLU", "SwitchMLP")


def plain_weight(layer: Any, rows: mx.array | slice = slice(None)) -> mx.array:
    """Some rows of a layer's weight, dequantized if need be."""
    if "scales" not in layer:
        return layer.weight[rows]
    packed = [layer[name][rows] for name in ("weight", "scales", "biases") if name in layer]
    return mx.dequantize(*packed, group_size=layer.group_size, bits=layer.bits, mode=layer.mode)


def weight_shape(layer: Any) -> tuple[int, ...]:
    """As it would be if it were not quantized."""
    *outer, inputs = layer.weight.shape
    return *outer, inputs * 32 // layer.bits if "scales" in layer else inputs
