"""Keeps the passes of all ranks in step, and their long waits for each other off the GPU.

Collectives run on the CPU. GPU work that needs one waits for it inside a command buffer, and Metal kills a
buffer that waits for about 5 s. So where a wait may be long, the host waits before it queues that work.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import mlx.core as mx

from ...protocol.split import Part
from ..model.hooks import split
from ..model.hooks.parts import ModelParts
from ..model.hooks.replace import replaced
from ..plan import ops

# A pass of no more tokens is bound by reading the weights, like one token's, and ends far within 5 s.
# Waiting on the host would only slow it down.
_SHORT_PASS_TOKENS = 32
_PIPELINE_COLLECTIVES = ("recv", "recv_like", "send", "all_gather")


def activation_type(parts: ModelParts) -> str:
    return str(parts.embeddings(mx.array([0])).dtype)


class Lockstep:
    def __init__(self, parts: ModelParts, part: Part, group: mx.distributed.Group) -> None:
        """From now on, every rank must make the same passes, of the same shapes, in the same order."""
        self._pipeline = part.mode == "pipeline"
        self._may_be_late = True  # whether some rank may be far from starting the next pass
        split.connect(parts, part, group, self._run_pass)

    def before(self, plan: ops.Plan) -> None:
        """A new pass may follow disk reads, images or drafts. One queued behind a decode step does not."""
        self._may_be_late |= any(isinstance(op, ops.Forward) for op in plan)

    def _run_pass(
        self, forward: Callable[..., mx.array], decoder: Any, tokens: mx.array, *positional: Any, **named: Any
    ) -> mx.array:
        # Drafts, and the tokens of a pass queued behind another, exist only on the leader's device.
        tokens, long = from_leader(tokens.astype(mx.int32)), tokens.size > _SHORT_PASS_TOKENS
        if long or self._may_be_late:
            mx.eval(tokens)  # a barrier: the sum ends only when every rank has got here
        self._may_be_late = long  # the leader's drafters go on to read the same chunk
        # After the barrier, the ranks of a tensor split are never more than a layer apart.
        with _waiting_on_host(_PIPELINE_COLLECTIVES if long and self._pipeline else ()):
            hidden = forward(decoder, tokens, *positional, **named)
        mx.async_eval(hidden)  # even if nothing samples it, as the other ranks wait in its collectives
        return hidden


def _waiting_on_host(collectives: tuple[str, ...]) -> AbstractContextManager[None]:
    """Inside, these return only once they have ended. mlx-lm's models call them in the middle of a pass."""
    waiting = {name: partial(_evaluated, getattr(mx.distributed, name)) for name in collectives}
    return replaced(*((mx.distributed, name, each) for name, each in waiting.items()))


def _evaluated(collective: Callable[..., mx.array], *positional: Any, **named: Any) -> mx.array:
    result = collective(*positional, **named)
    mx.eval(result)
    return result


def from_leader(array: mx.array) -> mx.array:
    """The leader's array, on every rank. The other ranks give any array of the same shape and type."""
    group = mx.distributed.init()
    shared = mx.distributed.all_sum(mx.zeros_like(array) if group.rank() else array, group=group)
    mx.async_eval(shared)  # a rank that does not read it must still take part, and in this order
    return shared


def features_from_leader(features: mx.array | None) -> mx.array:
    """The same for an image's features, whose shape only the leader knows."""
    shape: Any = from_leader(mx.array((0, 0, 0) if features is None else features.shape)).tolist()
    return from_leader(mx.zeros(shape) if features is None else features.astype(mx.float32))
