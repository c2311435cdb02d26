"""Reads hidden states out of a model's pass, and drops those whose logits nobody wants."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..cache.layer import LayerCache


class HiddenStates:
    """Each is `[rows, width, hidden size]`."""

    final: mx.array  # after the final norm

    def __init__(self) -> None:
        self.after_layer: dict[int, mx.array] = {}


class PassObserver(ABC):
    """Follows every pass of a network, and keeps what it needs in layers at the end of its stack."""

    layers: list[LayerCache]
    taps: Sequence[int] = ()  # the model's layers whose outputs it reads
    decoder_layers: Sequence[Any] = ()  # its own that are of the model's kind, and take the same positions

    @abstractmethod
    def observe(self, tokens: mx.array, hidden: HiddenStates, caches: list[Any]) -> None:
        """`caches` are its own layers, opened for the pass."""


class _Tap:
    """Stands in for a layer during one pass."""

    def __init__(self, layer: nn.Module, index: int, hidden: HiddenStates) -> None:
        self._layer, self._index, self._hidden = layer, index, hidden

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        output = self._layer(*positional, **named)
        self._hidden.after_layer[self._index] = output[0] if isinstance(output, tuple) else output
        return output


@contextmanager
def tapped(
    trunk: Any, name: str, last: mx.array | None, observers: Sequence[PassObserver]
) -> Iterator[HiddenStates]:
    """`trunk[name]` is the final norm. The output layer after it is the largest in most models."""
    hidden, originals = HiddenStates(), {name: (norm := trunk[name])}

    def final_norm(states: mx.array) -> mx.array:
        if observers:
            hidden.final = norm(states)
        if last is None:
            return hidden.final
        return norm(mx.take_along_axis(states, last, axis=1))

    if taps := {index for observer in observers for index in observer.taps}:
        layers = originals["layers"] = trunk["layers"]
        trunk["layers"] = [_Tap(each, at, hidden) if at in taps else each for at, each in enumerate(layers)]
    trunk[name] = final_norm
    try:
        yield hidden
    finally:
        for key, original in originals.items():
            trunk[key] = original
