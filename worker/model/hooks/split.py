"""Cuts a lazily loaded model down to one rank's part, with mlx-lm's own `pipeline()` and `shard()`.

A part starts out alone, with collectives that do nothing. So each rank loads and checks it at its own pace,
and no rank waits in a collective for another that took a different branch. They are joined afterwards.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ....protocol.split import Part
from .parts import ModelParts
from .replace import intercept, replace

_HEAD_COUNT = re.compile(r"(n|num)_(\w+_)?heads")


@dataclass(frozen=True)
class Place:
    """Stands in for a group that is not open yet. Cutting asks it only for these two numbers."""

    index: int
    count: int

    def rank(self) -> int:
        return self.index

    def size(self) -> int:
        return self.count


def splittable(module: Any) -> ModelParts:
    """Some multimodal wrappers do not pass on what their language model can do."""
    return ModelParts(module if hasattr(module, "shard") else ModelParts(module).text)


def takes_any_division(decoder: Any) -> bool:
    return "split" in signature(decoder.pipeline).parameters


def _shard(module: Any, place: Place) -> None:
    """The output layer stays whole, as only the leader samples."""
    owners = [(owner, owner["lm_head"]) for owner in module.modules() if "lm_head" in owner]
    module.shard(place)
    for owner, head in owners:
        if owner["lm_head"] is not head:
            replace(owner, "lm_head", head)
            replace(owner, "sharding_group", None)


def tied_layers(decoder: Any) -> list[int]:
    """Those that read the cache of an earlier one, as in DeepSeek V4.1. A part must be able to run alone."""
    count, tied = len(decoder.layers), []
    for first in range(1, count):
        stage = copy.copy(decoder)
        stage.pipeline(Place(0, 2), [count - first, first])
        tied += [first] * bool(getattr(stage, "_shared_in", None))
    return tied


def try_sharding(module: Any, count: int) -> str | None:
    """`shard()` rounds a count of heads down in silence, and the model fails only in its first pass."""
    counts = [
        (each, name, value)
        for each in module.modules()
        for name, value in vars(each).items()
        if _HEAD_COUNT.fullmatch(name) and type(value) is int
    ]
    failure = None
    try:
        _shard(module, Place(0, count))
    except Exception as error:
        failure = f"its weights do not divide among {count} Macs: {error}"
    for owner, name, before in counts:
        after = getattr(owner, name)
        repeated = after == 1 and count % before == 0  # some give several ranks the same key-value head
        if before % count and not repeated and (failure or after != before):
            return f"its {before} heads ({name}) do not divide among {count} Macs"
    return failure


def cut(module: Any, part: Part) -> ModelParts:
    """Returns the part, with its layers' weights in memory. Those of other ranks are never read."""
    parts, place = splittable(module), Place(part.rank, len(part.peers))
    decoder = parts.decoder
    if part.mode == "tensor":
        _shard(parts.module, place)
        # MLX has no call for a group of one, but gives one for a backend that is not set up.
        _set_group(parts, part, Place, mx.distributed.init(backend="nccl"))
    else:
        decoder.pipeline(place, *[list(part.layers)] * takes_any_division(decoder))
        _set_group(parts, part, Place, Place(0, 1))
    if part.rank:
        reads_tokens = part.mode == "tensor" or part.rank == place.count - 1
        replace(decoder, parts.embeddings_name, _InputOnly(parts.embeddings, reads_tokens))
        for owner in [owner for owner in parts.module.modules() if "lm_head" in owner]:
            replace(owner, "lm_head", _NoOutput(parts.embeddings.like.dtype))
    for layer in filter(None, parts.layers):  # a shard is cut from its whole weights, so take few at a time
        mx.eval(layer.parameters())
    return parts


def connect(parts: ModelParts, part: Part, group: mx.distributed.Group, call: Callable[..., Any]) -> None:
    """Join the part to the others. Each pass then goes through `call(forward, decoder, tokens, ...)`."""
    _set_group(parts, part, mx.distributed.Group, group)
    intercept(parts.decoder, call)


def _set_group(parts: ModelParts, part: Part, old: type, group: Any) -> None:
    if part.mode == "pipeline":
        replace(parts.decoder, "pipeline_rank", group.rank())
        replace(parts.decoder, "pipeline_size", group.size())
        return
    for module in parts.module.modules():  # each family keeps the group under names of its own
        for name in [name for name, value in vars(module).items() if isinstance(value, old)]:
            replace(module, name, group)


class _InputOnly(nn.Module):
    """The embeddings of a rank other than the leader, which never serve as the output layer.

    Past a pipeline's first stage they give only a shape, and values for the checks, so the table is dropped.
    """

    def __init__(self, table: Any, keep: bool) -> None:
        super().__init__()
        row = table(mx.array([0]))
        self.like = (mx.arange(row.size) / row.size).astype(row.dtype)
        self.table = table if keep else None

    def __call__(self, tokens: mx.array) -> mx.array:
        if self.table is not None:
            return self.table(tokens)
        return mx.sin(97.0 * (tokens[..., None] + 1) * self.like).astype(self.like.dtype)

    def as_linear(self, hidden: mx.array) -> mx.array:
        return hidden


class _NoOutput(nn.Identity):
    def __init__(self, dtype: mx.Dtype) -> None:
        super().__init__()
        self.weight = mx.zeros(0, dtype)  # some models read its type
