"""The transformer block that every tower is built from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn

from ...activations import ACTIVATIONS

Function = Callable[[mx.array], mx.array]

# Metal fuses attention only for certain widths of head. Zeros added to reach one change no score.
_FUSED_HEAD_WIDTHS = (64, 80, 128)


@dataclass(frozen=True)
class TowerShape:
    """The sizes that decide how a tower's work is cut up, and how much memory it takes."""

    patch: int  # the side of a patch, in pixels
    merge: int  # the side of the square of patches that becomes one token
    width: int
    output_width: int
    heads: int = 0
    head_width: int = 0
    mlp_width: int = 0

    @classmethod
    def of(cls, vision: Any, merge: int, output_width: int, head_width: int = 0) -> Self:
        """`vision` is one of transformers' configs."""
        width, heads = vision.hidden_size, vision.num_attention_heads
        head_width = head_width or width // heads
        return cls(vision.patch_size, merge, width, output_width, heads, head_width, vision.intermediate_size)

    @property
    def padded_head_width(self) -> int:
        return next((fused for fused in _FUSED_HEAD_WIDTHS if fused >= self.head_width), self.head_width)


class EncoderLayer(nn.Module):
    """Pre-norm attention and an MLP over `[patches, width]`, in two halves that each take any slice."""

    def __init__(
        self,
        shape: TowerShape,
        norm: Callable[[int], nn.Module],
        linear: Callable[[int, int], nn.Module],
        activation: str,
        gated: bool = False,
        kv_heads: int | None = None,
    ) -> None:
        super().__init__()
        self.shape, self.activation = shape, ACTIVATIONS[activation]
        self.scale = shape.head_width**-0.5
        self.norm1, self.norm2 = norm(shape.width), norm(shape.width)
        self.q_proj = linear(shape.width, shape.heads * shape.head_width)
        self.k_proj = linear(shape.width, (kv_heads or shape.heads) * shape.head_width)
        self.v_proj = linear(shape.width, (kv_heads or shape.heads) * shape.head_width)
        self.o_proj = linear(shape.heads * shape.head_width, shape.width)
        self.gate_proj = linear(shape.width, shape.mlp_width) if gated else None
        self.up_proj = linear(shape.width, shape.mlp_width)
        self.down_proj = linear(shape.mlp_width, shape.width)
        # Only Gemma 4 has these.
        self.q_norm: Any = nn.Identity()
        self.k_norm: Any = nn.Identity()
        self.v_norm: Any = nn.Identity()
        self.post_attention_layernorm: Any = nn.Identity()
        self.post_feedforward_layernorm: Any = nn.Identity()

    def project(self, x: mx.array, *rotation: mx.array) -> mx.array:
        """Queries, keys and values side by side: `[patches, all their heads, padded head width]`."""
        x, heads = self.norm1(x), (len(x), -1, self.shape.head_width)
        queries = self.q_norm(self.q_proj(x).reshape(heads))
        keys = self.k_norm(self.k_proj(x).reshape(heads))
        if rotation:
            queries, keys = _rotate(queries, *rotation), _rotate(keys, *rotation)
        joined = mx.concatenate([queries, keys, self.v_norm(self.v_proj(x).reshape(heads))], axis=1)
        padding = self.shape.padded_head_width - self.shape.head_width
        return mx.pad(joined, [(0, 0), (0, 0), (0, padding)]) if padding else joined

    def attend(self, keys: mx.array, values: mx.array, x: mx.array, queries: mx.array) -> mx.array:
        """The block's output for some patches, given the keys and values of all."""
        mixed = mx.fast.scaled_dot_product_attention(
            queries.swapaxes(0, 1)[None], keys, values, scale=self.scale
        )
        mixed = mixed[0, :, :, : self.shape.head_width].swapaxes(0, 1).reshape(len(x), -1)
        x = x + self.post_attention_layernorm(self.o_proj(mixed))
        normed = self.norm2(x)
        inner = self.up_proj(normed)
        inner = self.activation(self.gate_proj(normed)) * inner if self.gate_proj else self.activation(inner)
        return x + self.post_feedforward_layernorm(self.down_proj(inner))


def frequencies(count: int, base: float) -> mx.array:
    return mx.power(base, -mx.arange(count) / count)


def _rotate(x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    """Rotary embedding. The angles are `[patches, groups, pairs]`, and each group pairs its two halves."""
    cos, sin = cos[:, None], sin[:, None]
    first, second = mx.split(x.reshape(*x.shape[:2], cos.shape[2], -1), 2, axis=-1)
    turned = mx.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.reshape(x.shape).astype(x.dtype)
