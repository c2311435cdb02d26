"""Recurrent state. It cannot be trimmed, so a rejected draft is undone by running the layer again."""

import copy
import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache
from mlx_lm.models.ssm import ssm_update

from .layer import Arrays, LayerCache, Pass, Source

# Ends of the names of mlx-lm's mixers that take a mask. Whether a replay is right is checked at load.
_MIXERS = ("GatedDeltaNet", "DeltaAttention", "Mamba2Mixer", "Mamba2Block", "FalconH1Mixer", "ShortConv")
# In the names of a mixer's parts whose result for a token does not depend on the tokens after it.
_CAUSAL_PARTS = ("proj", "conv1d", "norm")

Replay = Callable[[mx.array], object]  # writes a pass's state again, given the mask of tokens to keep


class RecurrentState(ArraysCache, LayerCache):
    """An undo waits until the state is next read, so the host builds it while the device has other work.

    That may be never. So it must not hold its layer, or only the cycle collector would free the state.
    """

    def __init__(self, like: Arrays) -> None:
        self._undo: tuple[Replay, mx.array, mx.array] | None = None
        super().__init__(len(like))
        self.cache = [mx.zeros((1, *part.shape[1:]), part.dtype) for part in like]
        self.step = Pass([0], 0)
        self.replay: tuple[Replay, Arrays] | None = None  # of the open pass, with the state before it

    @property
    def cache(self) -> Any:
        if undo := self._undo:
            self._undo = None
            self._run(*undo)
        return self._state

    @cache.setter
    def cache(self, state: Any) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self._state, self._undo = state, None

    def blank(self) -> Self:
        return type(self)(self._state)

    def arrays(self) -> Arrays:
        return self.cache

    def open(self, step: Pass) -> Self:
        self.step = step
        if step.counts:
            self.prepare(lengths=step.counts)
        return self

    def allow_undo(self, replay: Replay) -> None:
        """Call this before a tentative pass writes the state."""
        self.replay = replay, self.bookmark()

    def commit(self, keep: Sequence[int]) -> None:
        if self.step.tentative and min(keep) < self.step.width:
            assert self.replay, "this layer cannot undo a token"
            replay, self._state = self.replay
            self._undo = replay, *self.step.kept(keep)
        self.finalize()
        self.replay = None

    def _run(self, replay: Replay, lengths: mx.array, mask: mx.array) -> None:
        # Another pass may be open by now. A mixer counts its lengths down, so each layer gets its own handle.
        of_open_pass, self.lengths = self.lengths, mx.array(lengths)
        replay(mask)
        self.lengths = of_open_pass

    def bookmark(self) -> Arrays:
        return list(self.cache)

    def rewind(self, bookmark: Arrays) -> None:
        self.cache = list(bookmark)

    def take(self, sources: Sequence[Source], slots: int, capacity: int) -> None:
        by_layer = groupby(sources, lambda source: source.layer)
        runs = [(layer, mx.array([source.row for source in run])) for layer, run in by_layer]
        self.cache = [
            mx.concatenate([layer.cache[index][rows] for layer, rows in runs])
            for index in range(len(self.cache))
        ]

    def snapshot(self, row: int, length: int) -> Arrays:
        return [part[mx.array([row])] for part in self.cache]  # a copy: a slice would pin its whole batch

    def restore(self, spans: list[Arrays], snapshot: Arrays, length: int, capacity: int) -> None:
        if snapshot:
            self.cache = [mx.array(part) for part in snapshot]


class ReplayableMixer(nn.Module):
    """Stands in for a recurrent mixer, and leaves its cache a way to redo a pass cheaply."""

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer
        self._names = tuple(inspect.signature(mixer).parameters)
        parts = [name for name, part in mixer.items() if isinstance(part, nn.Module)]
        self._causal_parts = frozenset(name for name in parts if any(each in name for each in _CAUSAL_PARTS))

    def __call__(self, *positional: Any, **named: Any) -> mx.array:
        arguments = dict(zip(self._names, positional, strict=False)) | named
        cache = arguments.get("cache")
        if not isinstance(cache, RecurrentState):
            return self.mixer(**arguments)
        cache.step.reach([arguments[self._names[0]]])
        if not cache.step.tentative:
            padding = cache.make_mask(cache.step.width)
            return self.mixer(**arguments if padding is None else arguments | {"mask": padding})
        # These parts hold nearly all the weights, so both runs share their results.
        mixer = copy.copy(self.mixer)
        for name in self._causal_parts:
            mixer[name] = _Once(mixer[name])
        run = partial(mixer, **arguments | {"cache": weakref.proxy(cache)})
        cache.allow_undo(lambda kept: run(mask=kept))
        return mixer(**arguments)


def make_mixers_replayable(model: Any) -> None:
    for layer in model.layers:
        for name, child in list(layer.items()):
            if type(child).__name__.endswith(_MIXERS):
                layer[name] = ReplayableMixer(child)
            if type(child).__name__ == "NemotronHMamba2Mixer":
                child._ssm = partial(_ssm_with_lengths, child)


def _ssm_with_lengths(
    mixer: Any, x: mx.array, b: mx.array, c: mx.array, dt: mx.array, cache: Any, mask: mx.array | None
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


class _Once:
    """Stands in for a module, and gives its first result again."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._result: mx.array | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *inputs: Any, **named: Any) -> mx.array | None:
        if self._result is None:
            self._result = self._module(*inputs, **named)
        return self._result
