"""Calls to time the forms on. They have a real call's shapes, and none of its arrays."""

from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from .forms import Call

_MOST_QUERIES = 64  # of a chunk are timed. On a CPU, timing all of them took over a second for each kind
_SCORE_BYTES = 16  # the most that a form takes for each score: four copies in float32


class Sample(NamedTuple):
    like: Call  # its arrays are zeros that are never evaluated, so they take no memory

    @classmethod
    def of(cls, call: Call) -> "Sample":
        call = shortened(call, 0)
        if call.quantization:
            keys, values = (mx.dequantize(*each, **call.quantization) for each in (call.keys, call.values))
            call = call._replace(keys=keys, values=values)
        return cls(tree_map(lambda x: mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x, call))

    @property
    def nbytes(self) -> int:
        """What a timing takes, where a form may copy the keys and values."""
        queries, keys, values, *_ = self.like
        scores = queries.size // queries.shape[3] * keys.shape[2]
        return 2 * (keys.nbytes + values.nbytes) + _SCORE_BYTES * scores

    def call(self) -> Call:
        call = tree_map(lambda x: _random(x) if isinstance(x, mx.array) else x, self.like)
        if call.ends:
            own = mx.array(call.ends)[:, None, None, None] + mx.arange(-call.queries.shape[2], 0)[:, None]
            behind = own - mx.arange(length := call.keys.shape[2])
            call = call._replace(mask=(behind >= 0) & (behind < (call.window or length)))
        if call.quantization:
            keys, values = (mx.quantize(each, **call.quantization) for each in (call.keys, call.values))
            call = call._replace(keys=keys, values=values)
        return call


def _random(like: mx.array) -> mx.array:
    """An outer product, as drawing every number would take a CPU longer than the timing."""
    column, row = (mx.random.normal(shape) for shape in ((*like.shape[:-1], 1), like.shape[-1:]))
    return column.astype(like.dtype) * row.astype(like.dtype)


def shortened(call: Call, tokens: int) -> Call:
    """Without its first tokens, and with only the last queries of a chunk."""
    shortest = min(call.ends) if call.ends else call.key_shape[2]
    tokens = min(tokens, shortest - 1)
    part = call.part(slice(None), slice(max(tokens - shortest, -_MOST_QUERIES), None), slice(tokens, None))
    return part._replace(ends=call.ends and [end - tokens for end in call.ends], window=call.window)
