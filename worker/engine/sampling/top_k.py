"""The largest few logits of a vocabulary, without sorting it."""

import math

import mlx.core as mx

_SMALLEST_BLOCK = 4


def top_k(logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The `count` highest values in each row, highest first, and their token ids."""
    rows, width = logits.shape
    block = 2 ** int(math.log2(max(1.0, math.sqrt(width / count))))
    if block < _SMALLEST_BLOCK:
        return _sorted_top(logits, count)
    # The best tokens all lie in the `count` blocks with the highest maxima.
    if width % block:
        logits = mx.pad(logits, [(0, 0), (0, -width % block)], constant_values=-mx.inf)
    blocks = logits.reshape(rows, -1, block)
    best_blocks = _top_indices(blocks.max(axis=2), count)
    candidates = blocks[mx.arange(rows)[:, None], best_blocks].reshape(rows, -1)
    values, indices = _sorted_top(candidates, count)
    return values, mx.take_along_axis(best_blocks, indices // block, axis=1) * block + indices % block


def _top_indices(values: mx.array, count: int) -> mx.array:
    return mx.argpartition(-values, count - 1, axis=1)[:, :count]


def _sorted_top(values: mx.array, count: int) -> tuple[mx.array, mx.array]:
    if count >= values.shape[1]:
        indices = mx.argsort(-values, axis=1)
    else:
        indices = _top_indices(values, count)
        order = mx.argsort(-mx.take_along_axis(values, indices, axis=1), axis=1)
        indices = mx.take_along_axis(indices, order, axis=1)
    return mx.take_along_axis(values, indices, axis=1), indices
