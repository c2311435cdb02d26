"""A one-layer model whose pass sleeps as long as a large model's takes on a Mac. Any MLX server can load it.

It shows what a scheduler's choices cost, and nothing of kernels, copies or memory limits.
"""

import time
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import qwen3

WIDTH = 32  # of its one key and one value


@dataclass
class ModelArgs(qwen3.ModelArgs):
    curve: Any = None  # the fields of a simulation's `Curve`
    ballast: int = 0  # weights that are never read, so that they outweigh the cache as a real model's do


class Weights(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.ballast = mx.zeros((args.ballast,))
        self._points, self._tile = tuple(zip(*args.curve["pass_ms"], strict=True)), args.curve["tile"]

    def __call__(self, x: mx.array) -> mx.array:
        (tokens, ms), count = self._points, x.size // x.shape[-1]
        count += -count % self._tile if count > self._tile // 2 else 0
        time.sleep((np.interp(count, tokens, ms) + max(0, count - tokens[-1]) * ms[-1] / tokens[-1]) / 1e3)
        return x * 0


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self._costs = args.curve["read"], args.curve["pair"], args.curve["expand"]

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        (rows, width, _), keys = x.shape, x[:, None, :, :WIDTH]
        if cache is not None:
            keys, _ = cache.update_and_fetch(keys, keys)
        read, pair, expand = self._costs
        time.sleep(rows * keys.shape[2] * (max(read, width * pair) + (width > 1) * expand))
        return x * 0 * keys[:, :, :1, :1].sum()


class Model(qwen3.Model):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__(args)
        (layer,) = self.model.layers
        layer.self_attn, layer.mlp = Attention(args), Weights(args)
