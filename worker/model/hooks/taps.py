"""Reads hidden states out of a model's pass, and drops those whose logits nobody wants."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from .parts import ModelParts
from .replace import proxied, replaced


class HiddenStates:
    """Each is `[rows, width, hidden size]`."""

    final: mx.array  # after the final norm

    def __init__(self) -> None:
        self.after_layer: dict[int, mx.array] = {}


@contextmanager
def tapped(
    parts: ModelParts, norm_name: str, last: mx.array | None, layers: Iterable[int], observed: bool
) -> Iterator[HiddenStates]:
    """With `last`, only that token of each row goes on to the output layer, the largest in most models."""
    hidden = HiddenStates()

    def final_norm(norm: Any, states: mx.array) -> mx.array:
        if observed:
            hidden.final = norm(states)
        return hidden.final if last is None else norm(mx.take_along_axis(states, last, axis=1))

    def tap(index: int, layer: Any, *positional: Any, **named: Any) -> Any:
        output = layer(*positional, **named)
        hidden.after_layer[index] = output[0] if isinstance(output, tuple) else output
        return output

    taps = (proxied(parts.layers, index, partial(tap, index)) for index in layers)
    with replaced(proxied(parts.decoder, norm_name, final_norm), *taps):
        yield hidden
