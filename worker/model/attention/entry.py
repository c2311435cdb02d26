"""What models call in place of mlx-lm's shared attention function."""

from typing import Any

import mlx.core as mx

from ..kv.attention import FullAttention
from ..kv.grouped import GroupedArrays
from .forms import Call
from .timings import attend


def attention(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
) -> mx.array:
    if not isinstance(keys, GroupedArrays):
        return attend(describe(Call(queries, keys, values, scale, mask, sinks), cache))
    layer, outputs = keys.layer, []
    for index, own_mask in enumerate(layer.split_mask(mask)):
        call = Call(
            queries[layer.rows[index]], keys.parts[index], values.parts[index], scale, own_mask, sinks
        )
        outputs.append(attend(describe(call, layer.groups[index])))
    return mx.concatenate(outputs)


def describe(call: Call, cache: Any) -> Call:
    """Add what the layer's cache knows of a call."""
    if hasattr(cache, "bits"):
        if call.sinks is not None:
            raise ValueError("attention sinks need keys that are not quantized")
        call = call._replace(quantization={"group_size": cache.group_size, "bits": cache.bits})
    if isinstance(cache, FullAttention) and (causal := cache.causal(call.mask)):
        call = call._replace(ends=causal[0], window=causal[1])
    return call
