"""Activation functions, by the names that checkpoints' configs give them."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn


@partial(mx.compile, shapeless=True)
def _gelu_tanh(x: mx.array) -> mx.array:
    # Equal to nn.gelu_approx, whose power and tanh are several times slower on the CPU.
    return x * mx.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "gelu": nn.gelu,
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "identity": lambda x: x,
    "relu": nn.relu,
    "sigmoid": mx.sigmoid,
    "silu": nn.silu,
    "tanh": mx.tanh,
}
