"""Pixtral, the tower of Mistral Small 3 and Ministral."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from transformers import PixtralVisionConfig

from ...activations import ACTIVATIONS
from .parts import EncoderLayer, TowerShape, frequencies
from .tower import Tower


class PixtralTower(Tower):
    def __init__(self, config: dict[str, Any]) -> None:
        vision: Any = PixtralVisionConfig(**config["vision_config"])
        text, width = config["text_config"], vision.hidden_size
        shape = TowerShape.of(vision, config.get("spatial_merge_size", 2), text["hidden_size"])
        super().__init__(shape, patch_bias=False)
        if config.get("vision_feature_layer", -1) != -1:
            raise ValueError("only the last layer's features are supported (vision_feature_layer)")
        norm, linear = partial(nn.RMSNorm, eps=1e-5), partial(nn.Linear, bias=False)
        self.base = vision.rope_parameters["rope_theta"]
        self.ln_pre = norm(width)
        self.blocks = [
            EncoderLayer(shape, norm, linear, vision.hidden_act, gated=True)
            for _ in range(vision.num_hidden_layers)
        ]
        biased = config.get("multimodal_projector_bias", False)
        self.norm = nn.RMSNorm(width, text["rms_norm_eps"])
        self.merging_layer = linear(width * shape.merge**2, width)
        self.linear_1 = nn.Linear(width, shape.output_width, biased)
        self.activation = ACTIVATIONS[config.get("projector_hidden_act", "gelu")]
        self.linear_2 = nn.Linear(shape.output_width, shape.output_width, biased)

    def embed(self, patches: mx.array, rows: mx.array, columns: mx.array, grid: tuple[int, int]) -> mx.array:
        return self.ln_pre(self.patch_embedding(patches))

    def angles(self, rows: mx.array, columns: mx.array) -> mx.array:
        rates = frequencies(self.shape.head_width // 2, self.base)
        return mx.concatenate([mx.outer(rows, rates[::2]), mx.outer(columns, rates[1::2])], axis=1)[:, None]

    def project(self, squares: mx.array) -> mx.array:
        merged = self.merging_layer(self.norm(squares).swapaxes(1, 2).flatten(1))
        return self.linear_2(self.activation(self.linear_1(merged)))
