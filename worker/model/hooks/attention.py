"""Sends the calls of mlx-lm's shared attention function to the engine's own attention.

Each architecture imports that function by name, so it is replaced in every one, and for the whole process.
"""

import inspect
import sys
from typing import Any

import mlx.core as mx

from ..attention.forms import Call
from ..attention.timings import attend
from ..kv.attention import FullAttention
from ..kv.grouped import GroupedArrays
from .guard import internal, require_same
from .replace import replace

_NAME = "scaled_dot_product_attention"


def take_over() -> None:
    original = getattr(internal("models.base"), _NAME)
    if original is _entry:
        return
    if list(inspect.signature(original).parameters) != list(inspect.signature(_entry).parameters):
        raise ValueError("mlx-lm's attention takes other arguments")
    arguments = *mx.random.normal((3, 1, 2, 4, 64), key=mx.random.key(0)), None, 0.1, "causal"
    require_same(_entry(*arguments), original(*arguments), "its results differ from mlx-lm's")
    for module in list(sys.modules.values()):
        if inspect.ismodule(module) and vars(module).get(_NAME) is original:
            replace(module, _NAME, _entry)


def _entry(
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
