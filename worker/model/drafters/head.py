"""Drafters that read the model's hidden states and borrow its embeddings.

What such a head must remember is more layers in the model's own stack, written by every pass. So it is
batched, undone, cached and restored with the rest, and no other code knows of it.
"""

import weakref
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ...plan.footprint import Footprint
from ..kv.attention import FullAttention
from ..kv.batch import BatchCache, Stack
from ..kv.layer import LayerCache
from ..kv.recurrent import RecurrentState
from ..measure import nbytes
from ..network import Network, PassObserver
from .drafter import Drafter


class Head(Drafter, PassObserver):
    def __init__(self, target: Network) -> None:
        """A subclass then sets `module`, `files` and `layers`."""
        if target.abilities.final_norm is None:
            raise ValueError("the hidden states of this architecture cannot be read")
        self.parts = target.parts
        self.hidden_like = self.embed(mx.array([[0]]))
        self.model_layers = target.cache_template[: target.num_own_layers]
        self._first = len(target.cache_template)

    def footprint_with(self, model: Footprint) -> Footprint:
        attention = [layer for layer in self.layers if isinstance(layer, FullAttention)]
        token_bytes = [layer.token_bytes for layer in attention if not layer.window]
        state_bytes = nbytes([layer.arrays() for layer in self.layers])
        # The states that it reads live to the end of a pass, beside their joined and projected copies.
        held = (2 * len(self.taps) + 4) * self.hidden_like.nbytes + sum(
            each.token_bytes for each in attention
        )
        return model + replace(
            model,
            weight_bytes=nbytes(self.module.parameters()),
            token_bytes=sum(token_bytes),
            largest_layer_token_bytes=max(token_bytes, default=0),
            windows=tuple((layer.window, layer.token_bytes) for layer in attention if layer.window),
            state_bytes=state_bytes,
            optional_state_bytes=state_bytes,
            arrays=sum(len(layer.arrays()) for layer in self.layers),
            activation_bytes=model.activation_bytes + held,
        )

    def own_layers(self, cache: BatchCache) -> list[LayerCache]:
        return cache.stacks[0].layers[self._first : self._first + len(self.layers)]

    def embed(self, tokens: mx.array) -> mx.array:
        """As the model's first layer gets them."""
        embeddings, decoder = self.parts.embeddings(tokens), self.parts.decoder
        return embeddings * decoder.embed_scale if hasattr(decoder, "embed_scale") else embeddings

    def logits(self, hidden: mx.array) -> mx.array:
        layer = self.parts.output_layer
        return getattr(layer, "as_linear", layer)(hidden)

    def weights_read(self) -> Any:
        return [self.module.parameters(), self.parts.output_layer.parameters()]


def view(layers: list[LayerCache], cache: BatchCache, back: int = 0) -> Stack:
    """Some of the model's layers as a stack of their own, so that what is written there is not kept."""
    stack = cache.stacks[0]
    return Stack(layers, [length - back for length in stack.lengths], stack.shifts)


class LastHidden(RecurrentState):
    """Each row's last hidden state.

    A row that resumes where there is no snapshot starts from zeros. That spoils one slot of a head's cache,
    which is cheaper than to have every model with a head resume only at snapshots.
    """

    def remember(self, hidden: mx.array) -> mx.array:
        """Returns the state before each of the pass's tokens."""
        states = mx.concatenate([self.cache[0], hidden.astype(self.cache[0].dtype)], axis=1)
        layer = weakref.proxy(self)

        def keep(_: object) -> None:
            if layer.lengths is None:
                layer.cache[0] = states[:, -1:] + 0  # a copy: a slice would pin the whole chunk's states
            else:
                layer.cache[0] = mx.take_along_axis(states, layer.lengths[:, None, None], axis=1)

        self.allow_undo(keep)
        keep(None)
        return states[:, :-1]
