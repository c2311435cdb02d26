"""Bidirectional attention for encoders, a block of queries at a time so that its memory stays linear."""

from collections.abc import Callable

import mlx.core as mx

QUERY_BLOCK = 512  # attention scores are held for this many queries at a time

Bias = Callable[[mx.array], mx.array]  # from [queries, keys] distances to [heads, queries, keys]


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
    tokens, scale = keys.shape[2], queries.shape[-1] ** -0.5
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
        block = queries[:, :, start : asking.stop], keys[:, :, span], values[:, :, span]
        blocks.append(mx.fast.scaled_dot_product_attention(*block, scale=scale, mask=mask))
    return mx.concatenate(blocks, axis=2)


def _distances(queries: range, keys: range) -> mx.array:
    return mx.arange(keys.start, keys.stop) - mx.arange(queries.start, queries.stop)[:, None]
