"""SigLIP, the tower of Gemma 3 and SmolVLM, with each one's projection."""

import math
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from transformers import Idefics3VisionConfig, SiglipVisionConfig

from .parts import EncoderLayer, TowerShape
from .tower import Tower


class SiglipTower(Tower):
    def __init__(self, vision: Any, merge: int, output_width: int) -> None:
        super().__init__(shape := TowerShape.of(vision, merge, output_width))
        norm = partial(nn.LayerNorm, eps=vision.layer_norm_eps)
        self.position_embedding = nn.Embedding((vision.image_size // shape.patch) ** 2, shape.width)
        self.blocks = [
            EncoderLayer(shape, norm, nn.Linear, vision.hidden_act) for _ in range(vision.num_hidden_layers)
        ]
        self.post_layernorm = norm(shape.width)

    def embed(self, patches: mx.array, rows: mx.array, columns: mx.array, grid: tuple[int, int]) -> mx.array:
        return self.patch_embedding(patches) + self.position_embedding(rows * grid[1] + columns)


class Gemma3Tower(SiglipTower):
    def __init__(self, config: dict[str, Any]) -> None:
        vision: Any = SiglipVisionConfig(**config["vision_config"])
        merge = vision.image_size // vision.patch_size // math.isqrt(config.get("mm_tokens_per_image", 256))
        super().__init__(vision, merge, config["text_config"]["hidden_size"])
        self.mm_soft_emb_norm = nn.RMSNorm(self.shape.width, vision.layer_norm_eps)
        self.mm_input_projection_weight = mx.zeros((self.shape.width, self.shape.output_width))

    def project(self, squares: mx.array) -> mx.array:
        pooled, norm = self.post_layernorm(squares).mean(axis=1), self.mm_soft_emb_norm
        return mx.fast.rms_norm(pooled, 1 + norm.weight, norm.eps) @ self.mm_input_projection_weight


class SmolVlmTower(SiglipTower):
    def __init__(self, config: dict[str, Any]) -> None:
        vision = Idefics3VisionConfig(**config["vision_config"])
        super().__init__(vision, config.get("scale_factor", 2), config["text_config"]["hidden_size"])
        self.proj = nn.Linear(self.shape.width * self.shape.merge**2, self.shape.output_width, bias=False)

    def project(self, squares: mx.array) -> mx.array:
        return self.proj(self.post_layernorm(squares).flatten(1))
