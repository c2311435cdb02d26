"""The tower of Qwen3-VL, Qwen3.5 and Qwen3.6."""

import math
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from transformers import Qwen3VLVisionConfig

from .parts import EncoderLayer, Function, TowerShape, frequencies
from .tower import Tower

_norm = partial(nn.LayerNorm, eps=1e-6)


class Merger(nn.Module):
    def __init__(self, shape: TowerShape, norm_after_merging: bool) -> None:
        super().__init__()
        merged = shape.width * shape.merge**2
        self.norm_after_merging = norm_after_merging
        self.norm = _norm(merged if norm_after_merging else shape.width)
        self.linear_fc1, self.linear_fc2 = nn.Linear(merged, merged), nn.Linear(merged, shape.output_width)

    def __call__(self, squares: mx.array) -> mx.array:
        x = self.norm(squares.flatten(1) if self.norm_after_merging else squares).flatten(1)
        return self.linear_fc2(nn.gelu(self.linear_fc1(x)))


class QwenTower(Tower):
    def __init__(self, config: dict[str, Any]) -> None:
        vision: Any = Qwen3VLVisionConfig(**{"deepstack_visual_indexes": []} | config["vision_config"])
        super().__init__(shape := TowerShape.of(vision, vision.spatial_merge_size, vision.out_hidden_size))
        self.base = vision.rope_parameters["rope_theta"]
        self.table_side = math.isqrt(vision.num_position_embeddings)
        self.tapped_blocks = tuple(vision.deepstack_visual_indexes)
        self.pos_embed = nn.Embedding(vision.num_position_embeddings, shape.width)
        self.blocks = [EncoderLayer(shape, _norm, nn.Linear, vision.hidden_act) for _ in range(vision.depth)]
        self.merger = Merger(shape, False)
        self.deepstack_merger_list = [Merger(shape, True) for _ in self.tapped_blocks]

    def embed(self, patches: mx.array, rows: mx.array, columns: mx.array, grid: tuple[int, int]) -> mx.array:
        """The learnt square of position embeddings is stretched over the grid, bilinearly."""
        x = self.patch_embedding(patches)
        stretched = sum(
            self.pos_embed(row * self.table_side + column) * (row_weight * column_weight)[:, None]
            for row, row_weight in self._neighbours(rows, grid[0])
            for column, column_weight in self._neighbours(columns, grid[1])
        )
        return (x + stretched).astype(x.dtype)

    def _neighbours(self, places: mx.array, length: int) -> list[tuple[mx.array, mx.array]]:
        exact = places * (self.table_side - 1) / max(1, length - 1)
        below = exact.astype(mx.int32)
        return [(below, 1 - (exact - below)), (mx.minimum(below + 1, self.table_side - 1), exact - below)]

    def angles(self, rows: mx.array, columns: mx.array) -> mx.array:
        rates = frequencies(self.shape.head_width // 4, self.base)
        return mx.concatenate([mx.outer(rows, rates), mx.outer(columns, rates)], axis=1)[:, None]

    def project(self, squares: mx.array) -> mx.array:
        return self.merger(squares)

    def taps(self) -> dict[int, Function]:
        return dict(zip(self.tapped_blocks, self.deepstack_merger_list, strict=True))
