"""Drafters that read the model's hidden states and borrow its embeddings.

What such a head must remember is more layers in the model's own stack, written by every pass. So it is
batched, undone, cached and restored with the rest, and no other code knows of it.
"""

from typing import Any

import mlx.core as mx

from ...cache.batch import BatchCache, Stack
from ...cache.layer import Layer
from ...cache.recurrent import RecurrentState
from ..network import Network
from ..taps import Rider
from .drafter import Drafter


class Head(Drafter, Rider):
    def __init__(self, target: Network, layers: list[Layer]) -> None:
        self.trunk, self._text = trunk_of(target), getattr(target.module, "language_model", target.module)
        self.layers, self._first = layers, len(target.blueprint)

    def own_stack(self, cache: BatchCache) -> Stack:
        stack = cache.stacks[0]
        return Stack(stack.layers[self._first : self._first + len(self.layers)], stack.lengths, stack.shifts)

    def embed(self, tokens: mx.array) -> mx.array:
        return embeddings_of(self.trunk)(tokens)

    @property
    def output_layer(self) -> Any:
        return self._text["lm_head"] if "lm_head" in self._text else embeddings_of(self.trunk)

    def logits(self, hidden: mx.array) -> mx.array:
        layer = self.output_layer
        return getattr(layer, "as_linear", layer)(hidden)


def trunk_of(target: Network) -> Any:
    """The module that holds the embeddings, the layers and the final norm."""
    if target.final_norm is None:
        raise ValueError("the hidden states of this architecture cannot be read")
    return target.final_norm[0]


def embeddings_of(trunk: Any) -> Any:
    return trunk["embed_tokens" if "embed_tokens" in trunk else "embeddings"]


def last_hidden_layer(target: Network) -> RecurrentState:
    return RecurrentState([embeddings_of(trunk_of(target))(mx.array([[0]]))])


def remember_last(state: RecurrentState, hidden: mx.array) -> mx.array:
    """Keep each row's last hidden state. Returns the state before each of the pass's tokens."""
    states = mx.concatenate([state.cache[0], hidden.astype(state.cache[0].dtype)], axis=1)

    def keep(_: object) -> None:
        if state.lengths is None:
            state[0] = states[:, -1:] + 0  # a copy: a slice would pin the whole chunk's states
        else:
            state[0] = mx.take_along_axis(states, state.lengths[:, None, None], axis=1)

    keep(None)
    state.replay = keep
    return states[:, :-1]
