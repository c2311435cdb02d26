"""Sends the calls of mlx-lm's shared attention function to the engine's own attention.

Each architecture imports that function by name, so it is replaced in every one, and for the whole process.
"""

import inspect
import sys
from collections.abc import Callable

import mlx.core as mx

from .guard import internal, require_same
from .replace import replace

_NAME = "scaled_dot_product_attention"


def take_over(entry: Callable[..., mx.array]) -> None:
    original = getattr(internal("models.base"), _NAME)
    if original is entry:
        return
    if list(inspect.signature(original).parameters) != list(inspect.signature(entry).parameters):
        raise ValueError("mlx-lm's attention takes other arguments")
    states = mx.random.normal((3, 1, 2, 4, 64), key=mx.random.key(0))
    arguments = states[0], states[1], states[2], None, 0.1, "causal"
    require_same(entry(*arguments), original(*arguments), "its results differ from mlx-lm's")
    for module in list(sys.modules.values()):
        if inspect.ismodule(module) and vars(module).get(_NAME) is original:
            replace(module, _NAME, entry)
