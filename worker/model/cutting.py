"""Cuts a lazily loaded model down to one rank's part, with mlx-lm's own `pipeline()` and `shard()`.

A part starts out alone, with collectives that do nothing. So each rank loads and probes at its own pace,
and no rank waits in a collective for another that took a different branch. They are joined afterwards.
"""

from dataclasses import dataclass
from inspect import signature
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...protocol.split import Part


@dataclass(frozen=True)
class Place:
    """Stands in for a group that is not open yet. Cutting asks it only for these two numbers."""

    index: int
    count: int

    def rank(self) -> int:
        return self.index

    def size(self) -> int:
        return self.count


def splittable(module: Any) -> Any:
    """Some multimodal wrappers do not pass on what their language model can do."""
    return module if hasattr(module, "shard") else getattr(module, "language_model", module)


def trunk_of(module: Any) -> Any:
    """The module that holds the embeddings and the layers."""
    for each in module.modules():
        if "layers" in each and embeddings_name(each) in each:
            return each
    raise ValueError("this architecture has no embeddings and layers that mlxd can tell apart")


def embeddings_name(trunk: Any) -> str:
    return "word_embeddings" if "word_embeddings" in trunk else "embed_tokens"


def takes_any_division(trunk: Any) -> bool:
    return "split" in signature(trunk.pipeline).parameters


def shard(module: Any, place: Place) -> None:
    """The output layer stays whole, as only the leader samples."""
    owners = [(owner, owner["lm_head"]) for owner in module.modules() if "lm_head" in owner]
    module.shard(place)
    for owner, head in owners:
        if owner["lm_head"] is not head:
            owner.lm_head, owner.sharding_group = head, None


def cut(module: Any, part: Part) -> Any:
    """Returns the part, with its weights in memory. Those of other ranks are never read."""
    module, place = splittable(module), Place(part.rank, len(part.peers))
    trunk = trunk_of(module)
    if part.mode == "tensor":
        shard(module, place)
        # MLX has no call for a group of one, but gives one for a backend that is not set up.
        set_group(module, Place, mx.distributed.init(backend="nccl"))
    else:
        trunk.pipeline(place, *[list(part.layers)] * takes_any_division(trunk))
        trunk.pipeline_rank, trunk.pipeline_size = 0, 1
    if part.rank:
        reads_tokens = part.mode == "tensor" or part.rank == place.count - 1
        name = embeddings_name(trunk)
        trunk[name] = _InputOnly(trunk[name], reads_tokens)
        for owner in [owner for owner in module.modules() if "lm_head" in owner]:
            owner.lm_head = _NoOutput(trunk[name].like.dtype)
    for layer in filter(None, trunk.layers):  # a shard is cut from its whole weights, so take few at a time
        mx.eval(layer.parameters())
    return module


def set_group(module: Any, old: type, group: mx.distributed.Group) -> None:
    for each in module.modules():
        for name in [name for name, value in vars(each).items() if isinstance(value, old)]:
            setattr(each, name, group)


class _InputOnly(nn.Module):
    """A follower's embeddings, which never serve as the output layer.

    Past a pipeline's first stage they give only a shape, and values for the probes, so the table is dropped.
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
