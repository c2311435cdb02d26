"""Activations and bidirectional attention.

MLX's CPU build computes `erf` and `exp` one value at a time, which takes longer than an encoder's matrix
products. Its arithmetic is vectorized, so there both come from a polynomial, to within 2e-5.
"""

import math
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from ..device import ON_GPU

QUERY_BLOCK = 512  # attention scores are held for this many queries at a time

Bias = Callable[[mx.array], mx.array]  # from [queries, keys] distances to [heads, queries, keys]

# Abramowitz and Stegun's formula 7.1.28 for erfc, scaled to take x in place of x / sqrt(2).
_ERFC = (0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638)
_NORMAL_TAILS = [term / math.sqrt(2) ** power for power, term in enumerate(_ERFC, 1)]
_EXP = [1 / (16**power * math.factorial(power)) for power in range(1, 5)]


def gelu(x: mx.array) -> mx.array:
    if not _prefers_arithmetic(x):
        return nn.gelu(x)
    size = mx.abs(x)
    return mx.maximum(x, 0) - 0.5 * size / _sixteenth_power(size, _NORMAL_TAILS)


def silu(x: mx.array) -> mx.array:
    if not _prefers_arithmetic(x):
        return nn.silu(x)
    size = mx.abs(x)
    return mx.maximum(x, 0) - size / (1 + _sixteenth_power(size, _EXP))


ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "gelu": gelu,
    "gelu_new": nn.gelu_approx,
    "gelu_pytorch_tanh": nn.gelu_approx,
    "relu": nn.relu,
    "silu": silu,
}


def visible(queries: range, keys: range, lengths: mx.array | None, reach: int | None) -> mx.array | None:
    """A mask of the keys that are no padding and within `reach`. None if all of them are."""
    columns = mx.arange(keys.start, keys.stop)
    real = None if lengths is None else columns < lengths[:, None, None, None]
    if reach is None or max(queries[-1] - keys[0], keys[-1] - queries[0]) <= reach:
        return real
    distances = mx.abs(_distances(queries, keys))
    near = distances <= reach
    # Padding sees itself, since a query that sees nothing gives NaN.
    return near if real is None else near & (real | (distances == 0))


def attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    lengths: mx.array | None,
    reach: int | None = None,
    bias: Bias | None = None,
) -> mx.array:
    """The arrays are [rows, heads, tokens, head width]. With a `reach`, time is linear in the length."""
    tokens = keys.shape[2]
    step = QUERY_BLOCK if reach is None else min(QUERY_BLOCK, max(128, 2 * reach))
    margin = tokens if reach is None else reach
    blocks: list[mx.array] = []
    for start in range(0, queries.shape[2], step):
        if reach is None:
            mx.eval(blocks)  # frees the last block's scores
        asking = range(start, min(start + step, queries.shape[2]))
        seen = range(max(0, start - margin), min(tokens, asking.stop + margin))
        mask = visible(asking, seen, lengths, reach)
        if bias:
            added = bias(_distances(asking, seen))
            mask = added if mask is None else mx.where(mask, added, -mx.inf)
        span = slice(seen.start, seen.stop)
        blocks.append(_mix(queries[:, :, start : asking.stop], keys[:, :, span], values[:, :, span], mask))
    return mx.concatenate(blocks, axis=2)


def _mix(queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None) -> mx.array:
    scale = queries.shape[-1] ** -0.5
    if not _prefers_arithmetic(queries):
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)
    scores = (queries * scale) @ keys.swapaxes(2, 3)
    if mask is not None:
        scores += mx.where(mask, 0.0, -mx.inf) if mask.dtype == mx.bool_ else mask
    weights = 1 / _sixteenth_power(scores.max(axis=-1, keepdims=True) - scores, _EXP)
    return weights @ values / weights.sum(axis=-1, keepdims=True)


def _distances(queries: range, keys: range) -> mx.array:
    return mx.arange(keys.start, keys.stop) - mx.arange(queries.start, queries.stop)[:, None]


def _prefers_arithmetic(x: mx.array) -> bool:
    return not ON_GPU and x.dtype == mx.float32


def _sixteenth_power(x: mx.array, terms: list[float]) -> mx.array:
    """(1 + terms[0] x + terms[1] x² + ...) to the 16th."""
    y = x * terms[-1]
    for term in reversed(terms[:-1]):
        y = (y + term) * x
    return (y + 1).square().square().square().square()
