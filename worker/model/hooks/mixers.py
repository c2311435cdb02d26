"""Recurrent mixers that skip padding, and leave their cache a cheap way to run a pass again.

A recurrent state cannot be trimmed, so that is how a rejected draft is undone. `checks.check_undo` proves it.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx

from ..kv.recurrent import RecurrentState
from .guard import internal
from .parts import ModelParts
from .replace import Proxy, intercept, replace

# In the names of a mixer's parts whose result for a token does not depend on the tokens after it.
_CAUSAL_PARTS = ("proj", "conv1d", "norm")


def make_replayable(parts: ModelParts) -> None:
    for mixer in parts.mixers():
        if type(mixer).__name__ == "NemotronHMamba2Mixer":
            replace(mixer, "_ssm", partial(_ssm_with_lengths, internal("models.ssm:ssm_update"), mixer))
        if "mask" not in _argument_names(type(mixer).__call__):
            raise ValueError(f"{type(mixer).__name__} takes no mask")
        intercept(mixer, _mix)


def _mix(forward: Callable[..., Any], mixer: Any, *positional: Any, **named: Any) -> mx.array:
    arguments = dict(zip(_argument_names(forward), positional, strict=False)) | named
    state = arguments.get("cache")
    if not isinstance(state, RecurrentState):
        return forward(mixer, **arguments)
    state.step.begin_layer([arguments[_argument_names(forward)[0]]])
    if not state.step.tentative:
        padding = {"mask": state.step.kept(state.step.counts)[1]} if state.step.counts else {}
        return forward(mixer, **arguments | padding)
    # These parts hold nearly all the weights, so the pass and its replay share their results.
    twin = copy.copy(mixer)
    for name, part in mixer.items():
        if callable(part) and any(each in name for each in _CAUSAL_PARTS):
            replace(twin, name, Proxy(part, partial(_first_result, [])))
    run = partial(forward, twin, **arguments | {"cache": weakref.proxy(state)})
    state.allow_undo(lambda kept: run(mask=kept))
    return forward(twin, **arguments)


@cache
def _argument_names(forward: Callable[..., Any]) -> list[str]:
    """Those after `self`. The first is the input."""
    return list(inspect.signature(forward).parameters)[1:]


def _first_result(results: list[mx.array], part: Any, *inputs: Any, **named: Any) -> mx.array:
    if not results:
        results.append(part(*inputs, **named))
    return results[0]


def _ssm_with_lengths(
    ssm_update: Any, mixer: Any, x: mx.array, b: mx.array, c: mx.array, dt: mx.array, cache: Any, mask: Any
) -> mx.array:
    """Nemotron-H's own leaves out the rows' lengths, which the state after a masked token depends on."""
    x = mx.unflatten(x, -1, (mixer.num_heads, mixer.head_dim))
    b, c = (mx.unflatten(each, -1, (mixer.n_groups, mixer.ssm_state_size)) for each in (b, c))
    state, lengths = (cache[1], cache.lengths) if cache else (None, None)
    weights = mixer.D.astype(x.dtype)
    y, state = ssm_update(
        x, mixer.A_log, b, c, weights, dt, mixer.dt_bias, state, mixer.time_step_limit, mask, lengths
    )
    if cache:
        cache[1] = state
    return y.flatten(-2)
