"""Drafters that read the model's hidden states and borrow its embeddings.

What such a head must remember is more layers in the model's own stack, written by every pass. So it is
batched, undone, cached and restored with the rest, and no other code knows of it.
"""

import weakref
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...plan.footprint import Footprint
from ..hooks.loader import load_weights
from ..kv.attention import FullAttention, QuantizedAttention
from ..kv.batch import BatchCache, Stack
from ..kv.layer import LayerCache
from ..kv.recurrent import RecurrentState
from ..measure import nbytes
from ..network import Network, PassObserver
from ..weights import Weights
from .drafter import Drafter

_GROUP_SIZE, _FEWEST_BITS = 64, 4
_ROUTERS = ("gate", "centroids")  # small, and a rounded choice there changes all that follows


class Head(Drafter, PassObserver):
    def __init__(self, target: Network) -> None:
        """A subclass then calls `fill`, and sets `layers`."""
        if target.abilities.final_norm is None:
            raise ValueError("the hidden states of this architecture cannot be read")
        self.parts = target.parts
        self.hidden_like = self.embed(mx.array([[0]]))
        self.model_layers = target.cache_template[: target.num_own_layers]
        self.kv_bits = next(
            (each.bits for each in self.model_layers if isinstance(each, QuantizedAttention)), None
        )
        self._first = len(target.cache_template)

    def fill(self, module: nn.Module, weights: Weights, dtype: mx.Dtype) -> None:
        """Take this module, and give it its weights. Nothing is read until they are evaluated.

        A head in 16 bits is quantized as its model is. It is read for every draft, so would cost up to four
        times as much, and its rounding cannot change a reply.
        """
        self.module = module
        load_weights(module, {name: _cast(name, weight, dtype) for name, weight in weights.items()})
        if (bits := _bits(self.parts.decoder)) and not _bits(module):
            nn.quantize(module, _GROUP_SIZE, max(min(bits), _FEWEST_BITS), class_predicate=_worth_quantizing)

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


def _bits(module: nn.Module) -> set[int]:
    return {layer.bits for layer in module.modules() if "scales" in layer}


def _worth_quantizing(path: str, layer: nn.Module) -> bool:
    able = hasattr(layer, "to_quantized") and layer["weight"].shape[-1] % _GROUP_SIZE == 0
    return able and not path.endswith(_ROUTERS)


def _cast(name: str, weight: mx.array, dtype: mx.Dtype) -> mx.array:
    # A router's bias holds differences that 16 bits would round away.
    if not mx.issubdtype(weight.dtype, mx.floating) or name.endswith("e_score_correction_bias"):
        return weight
    return weight.astype(dtype)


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
