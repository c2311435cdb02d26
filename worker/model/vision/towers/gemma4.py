"""Gemma 4's tower, and the embedder of its "unified" models, which have no blocks."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from transformers import Gemma4UnifiedVisionConfig, Gemma4VisionConfig

from .parts import EncoderLayer, TowerShape, frequencies
from .tower import Tower


class ClippedLinear(nn.Module):
    """The smaller models were trained with limits on each layer's inputs and outputs."""

    def __init__(self, inputs: int, outputs: int, clipped: bool) -> None:
        super().__init__()
        self.linear, self.clipped = nn.Linear(inputs, outputs, bias=False), clipped
        if clipped:
            self.input_min = self.input_max = self.output_min = self.output_max = mx.zeros(())

    def __call__(self, x: mx.array) -> mx.array:
        if not self.clipped:
            return self.linear(x)
        y = self.linear(mx.clip(x, self.input_min, self.input_max).astype(x.dtype))
        return mx.clip(y, self.output_min, self.output_max).astype(x.dtype)


class Gemma4Tower(Tower):
    def __init__(self, config: dict[str, Any]) -> None:
        vision: Any = Gemma4VisionConfig(**config["vision_config"])
        output_width = config["text_config"]["hidden_size"]
        shape = TowerShape.of(vision, vision.pooling_kernel_size, output_width, vision.head_dim)
        super().__init__(shape, patch_bias=False)
        self.base, self.eps = vision.rope_parameters["rope_theta"], vision.rms_norm_eps
        self.position_embedding_table = mx.zeros((2, vision.position_embedding_size, shape.width))
        self.blocks = [self._block(vision) for _ in range(vision.num_hidden_layers)]
        if vision.standardize:
            self.std_bias = self.std_scale = mx.zeros((shape.width,))
        self.embedding_projection = nn.Linear(shape.width, shape.output_width, bias=False)

    def _block(self, vision: Any) -> EncoderLayer:
        shape, norm = self.shape, partial(nn.RMSNorm, eps=self.eps)
        linear = partial(ClippedLinear, clipped=vision.use_clipped_linears)
        block = EncoderLayer(shape, norm, linear, vision.hidden_activation, True, vision.num_key_value_heads)
        block.scale = 1.0
        block.q_norm, block.k_norm = norm(shape.head_width), norm(shape.head_width)
        block.v_norm = partial(mx.fast.rms_norm, weight=None, eps=self.eps)
        block.post_attention_layernorm, block.post_feedforward_layernorm = (
            norm(shape.width),
            norm(shape.width),
        )
        return block

    def embed(self, patches: mx.array, rows: mx.array, columns: mx.array, grid: tuple[int, int]) -> mx.array:
        table = self.position_embedding_table
        return self.patch_embedding(2 * (patches - 0.5)) + (table[0][columns] + table[1][rows])

    def angles(self, rows: mx.array, columns: mx.array) -> mx.array:
        rates = frequencies(self.shape.head_width // 4, self.base)
        return mx.stack([mx.outer(columns, rates), mx.outer(rows, rates)], axis=1)

    def project(self, squares: mx.array) -> mx.array:
        pooled = squares.astype(mx.float32).mean(axis=1) * self.shape.width**0.5  # past float16's range
        if "std_bias" in self:
            pooled = (pooled - self.std_bias) * self.std_scale
        return self.embedding_projection(mx.fast.rms_norm(pooled, None, self.eps).astype(squares.dtype))


class Gemma4UnifiedTower(Tower):
    def __init__(self, config: dict[str, Any]) -> None:
        vision: Any = Gemma4UnifiedVisionConfig(**config["vision_config"])
        patch, width = vision.patch_size * vision.pooling_kernel_size, vision.mm_embed_dim
        super().__init__(TowerShape(patch, 1, width, config["text_config"]["hidden_size"]))
        self.eps = vision.rms_norm_eps
        self.patch_ln1, self.patch_ln2 = nn.LayerNorm(3 * patch**2), nn.LayerNorm(width)
        self.pos_embedding = mx.zeros((vision.mm_posemb_size, 2, width))
        self.pos_norm = nn.LayerNorm(width)
        self.embedding_projection = nn.Linear(width, self.shape.output_width, bias=False)

    def embed(self, patches: mx.array, rows: mx.array, columns: mx.array, grid: tuple[int, int]) -> mx.array:
        x = self.patch_ln2(self.patch_embedding(self.patch_ln1(patches)))
        return self.pos_norm(x + (self.pos_embedding[columns, 0] + self.pos_embedding[rows, 1]))

    def project(self, squares: mx.array) -> mx.array:
        return self.embedding_projection(mx.fast.rms_norm(squares[:, 0], None, self.eps))
