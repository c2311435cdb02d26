"""Ways to compute one call of attention. They differ only in rounding, and in their speed on a device."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from ...plan.footprint import is_narrow
from ..device import ON_GPU, ON_METAL
from ..hooks.guard import internal

# Metal's kernel for few queries takes so many for each head, and so many for each key head.
_VECTOR_WIDTH, _VECTOR_QUERIES = 8, 32
# On CUDA, the product loses less on this many scores than the fused kernel does on a pass's new length.
_MOST_SCORES = 1 << 28


class Call(NamedTuple):
    queries: mx.array  # `[rows, heads, width, size]`
    keys: Any  # `[rows, key heads, length, size]`, or the three arrays of `mx.quantize`
    values: Any
    scale: float
    mask: Any  # None, "causal" or an array
    sinks: mx.array | None = None
    quantization: dict[str, int] | None = None  # `group_size` and `bits`
    # Where the mask is an array that is known to be causal: each row's number of keys, and any window.
    ends: list[int] | None = None
    window: int | None = None

    @property
    def key_shape(self) -> tuple[int, ...]:
        return (self.keys[0] if self.quantization else self.keys).shape

    def part(self, rows: slice, queries: slice, keys: slice) -> "Call":
        mask = self.mask
        if isinstance(mask, mx.array):
            count, _, width, _ = self.queries.shape
            shape = mx.broadcast_shapes(mask.shape, (count, 1, width, self.key_shape[2]))
            mask = mx.broadcast_to(mask, shape)[rows, :, queries, keys]
        cut_keys, cut_values = tree_map(lambda array: array[rows, :, keys], (self.keys, self.values))
        cut = self.queries[rows, :, queries]
        return Call(cut, cut_keys, cut_values, self.scale, mask, self.sinks, self.quantization)


Form = Callable[[Call], mx.array]


def _fused(call: Call, **options: Any) -> mx.array:
    """What mlx-lm does: one call of MLX's kernel, or for quantized keys a product for each head."""
    queries, keys, values, scale, mask, sinks, quantization, *_ = call
    if quantization:
        attend = internal("models.base").quantized_scaled_dot_product_attention
        return attend(mx.array(queries), keys, values, scale, mask, **quantization)  # it scales them in place
    attend = mx.fast.scaled_dot_product_attention
    return attend(queries, keys, values, scale=scale, mask=mask, sinks=sinks, **options)


def _product(call: Call) -> mx.array:
    """All the queries of a key head as one matrix, so that its keys and values are read once."""
    (rows, heads, width, size), (_, key_heads, length, _) = call.queries.shape, call.key_shape

    def multiply(left: mx.array, right: Any, transpose: bool) -> mx.array:
        left = left.reshape(rows, key_heads, -1, size if transpose else length)
        if call.quantization:
            result = mx.quantized_matmul(left, *right, transpose=transpose, **call.quantization)
        else:
            result = left @ (right.swapaxes(2, 3) if transpose else right)
        return result.reshape(rows, heads, width, -1)

    scores, mask = multiply(call.queries * call.scale, call.keys, True), call.mask
    if isinstance(mask, str):
        mask = mx.arange(length - width, length)[:, None] >= mx.arange(length)
    if mask is not None:
        hidden = mx.finfo(scores.dtype).min
        scores = mx.where(mask, scores, hidden) if mask.dtype == mx.bool_ else scores + mask
    if call.sinks is not None:  # a sink is one more score, which has no value
        sinks = mx.broadcast_to(call.sinks.astype(scores.dtype)[:, None, None], (rows, heads, width, 1))
        scores = mx.concatenate([scores, sinks], axis=-1)
    weights = _softmax(scores)
    return multiply(weights if call.sinks is None else weights[..., :length], call.values, False)


def _softmax(scores: mx.array) -> mx.array:
    if ON_GPU:
        return mx.softmax(scores, axis=-1, precise=True)
    # On a CPU, MLX's softmax is up to half of attention, and its power is three times as fast as its exp.
    # In base two a masked score overflows to minus infinity, whose power is quicker than an underflow.
    weights = 2 ** ((scores.astype(mx.float32) - scores.max(axis=-1, keepdims=True)) * math.log2(math.e))
    return (weights / weights.sum(axis=-1, keepdims=True)).astype(scores.dtype)


def _row_by_row(form: Form, call: Call) -> mx.array:
    """Reads no padding, and needs no mask but for a window."""
    ends = call.ends or ()
    if not call.window:
        call = call._replace(mask="causal" if call.queries.shape[2] > 1 else None)
    rows = (call.part(slice(row, row + 1), slice(None), slice(end)) for row, end in enumerate(ends))
    return mx.concatenate(list(map(form, rows)))


def _slice_width(call: Call) -> int:
    return max(1, min(_VECTOR_WIDTH, _VECTOR_QUERIES * call.key_shape[1] // call.queries.shape[1]))


def _slices(call: Call) -> mx.array:
    """Verifies drafts a few at a time, as more would fall off Metal's kernel for few queries."""
    width, step, outputs = call.queries.shape[2], _slice_width(call), []
    for start in range(0, width, step):
        # A causal mask aligns the last query with the last key, so the keys of later slices are cut off.
        later = max(0, width - start - step) if isinstance(call.mask, str) else 0
        outputs.append(_fused(call.part(slice(None), slice(start, start + step), slice(-later or None))))
    return mx.concatenate(outputs, axis=2)


def _window(call: Call) -> mx.array:
    """Told of a window in place of its mask, Metal's kernel skips the blocks outside it."""
    return _fused(call._replace(mask="causal"), window_size=call.window)


def _dequantized(call: Call) -> mx.array:
    """A copy of one layer's keys and values is smaller than a chunk's scores, which the kernel avoids."""
    keys, values = (mx.dequantize(*each, **call.quantization or {}) for each in (call.keys, call.values))
    return _fused(call._replace(keys=keys, values=values, quantization=None))


FORMS: dict[str, Form] = {
    "dequantized": _dequantized,
    "fused": _fused,
    "window": _window,
    "slices": _slices,
    "product": _product,
    "fused by row": partial(_row_by_row, _fused),
    "product by row": partial(_row_by_row, _product),
}


def forms_for(call: Call) -> tuple[str, ...]:
    """The forms that can compute this call. The others are checked against the first."""
    width, plain = call.queries.shape[2], not call.quantization
    narrow, uneven = is_narrow(width, not plain), call.ends and min(call.ends) < max(call.ends)
    # Every form's workspace is counted. So on Metal, where a chunk needs no scores, none may build them.
    # A chunk with no mask is a drafter's, which only writes its keys.
    many = call.queries.size // call.queries.shape[3] * call.key_shape[2] > _MOST_SCORES
    scores = narrow or not (ON_METAL or call.mask is None or many)
    possible = {
        "dequantized": not plain and not narrow,
        "fused": plain or scores,
        "window": plain and call.window and not uneven,
        "slices": plain and narrow and width > _slice_width(call),
        "product": scores,
        "fused by row": narrow and uneven,
        "product by row": narrow and uneven,
    }
    return tuple(name for name, fits in possible.items() if fits)
