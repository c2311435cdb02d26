"""Joins a rank's part to the others, and keeps the collectives of all ranks in step."""

from typing import Any

import mlx.core as mx

from ...protocol.split import Part
from ..model.cutting import embeddings_name, set_group, trunk_of


def activation_type(module: Any) -> str:
    trunk = trunk_of(module)
    return str(trunk[embeddings_name(trunk)](mx.array([0])).dtype)


def connect(module: Any, part: Part, group: mx.distributed.Group) -> None:
    """From now on, every rank must make the same passes, of the same shapes, in the same order."""
    trunk = trunk_of(module)
    if part.mode == "tensor":
        set_group(module, mx.distributed.Group, group)
    else:
        trunk.pipeline_rank, trunk.pipeline_size = group.rank(), group.size()

    class InStep(type(trunk)):
        def __call__(self, tokens: mx.array, *positional: Any, **named: Any) -> mx.array:
            # Drafts and the tokens of a pass that runs ahead exist only on the leader's device.
            hidden = super().__call__(from_leader(tokens.astype(mx.int32)), *positional, **named)
            mx.async_eval(hidden)  # even if nothing samples it, as the other ranks wait in its collectives
            return hidden

    object.__setattr__(trunk, "__class__", InStep)


def from_leader(array: mx.array) -> mx.array:
    """The leader's array, on every rank. A follower gives any of the same shape and type."""
    group = mx.distributed.init()
    shared = mx.distributed.all_sum(mx.zeros_like(array) if group.rank() else array, group=group)
    mx.async_eval(shared)  # a rank that does not read it must still take part, and in this order
    return shared


def features_from_leader(features: mx.array | None) -> mx.array:
    """The same for an image's features, of which a follower knows nothing."""
    shape: Any = from_leader(mx.array((0, 0, 0) if features is None else features.shape)).tolist()
    return from_leader(mx.zeros(shape) if features is None else features.astype(mx.float32))
