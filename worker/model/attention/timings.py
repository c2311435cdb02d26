"""Picks the fastest form for each kind of call, by timing the forms on the first real call of that kind.

So only kinds that occur are timed, on their own arrays and within their pass's workspace. A timing runs no
collective and every form gives the same result, so each rank of a split chooses for itself.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import mlx.core as mx

from ..hooks.guard import optional, require_same
from .forms import FORMS, Call, Form, forms_for

_FIRST_REQUEST_SECONDS = 60.0  # a load's first request is spared the timings, unless it lasts this long
_LEAST_LENGTH = 256  # shorter contexts are one kind, as their time is all in launching kernels
_MOST_QUERIES = 64  # of a chunk are timed. On a CPU, timing all of them took over a second for each kind
_MOSTLY_FILLED = 0.75  # of a batch's keys, where the rest are padding
# A call that is quicker than this is timed in runs of several, or waiting for the device would be most of it.
_QUICK_SECONDS, _RUN = 0.002, 6
_SLOW_SECONDS = 0.02  # a slower call is timed only once, as the machine's noise is small beside it
_MARGIN = 1.1  # a later form must beat the first by more than a timing's noise


class Case(NamedTuple):
    """A kind of call. Its rows, width and length are rounded up to powers of four."""

    forms: tuple[str, ...]
    heads: tuple[int, int, int]  # of queries, of keys, and their size
    rows: int
    width: int
    length: int
    mask: str

    def __str__(self) -> str:
        heads = "{}/{} heads of {}".format(*self.heads)
        return f"{heads}, {self.rows} x {self.width} queries, {self.length} keys, {self.mask}"


Timed = list[tuple[Case, dict[str, float]]]  # each form's seconds, the chosen one first


class Timings:
    def __init__(self, known: Timed | None = None, remember: Callable[[Timed], None] | None = None) -> None:
        self.seconds, self._remember = dict(known or ()), remember
        self.spent = 0.0  # seconds that timing has taken within `in_use`
        self._starts_at = time.monotonic() + _FIRST_REQUEST_SECONDS

    @property
    def report(self) -> dict[str, dict[str, float]]:
        return {
            str(case): seconds for case, seconds in sorted(self.seconds.items(), key=lambda each: each[0][1:])
        }

    def start(self) -> None:
        self._starts_at = 0.0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Outside this, as in the checks at load, every call takes its first form."""
        self.spent, token = 0.0, _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)
        if self.spent and self._remember:
            self._remember(list(self.seconds.items()))

    def choose(self, call: Call, forms: tuple[str, ...]) -> str:
        case = _case(call, forms)
        if case not in self.seconds and time.monotonic() >= self._starts_at:
            mx.eval(call)
            mx.synchronize()
            began = time.perf_counter()
            self.seconds[case] = _time_forms(_shortened(call, 0), forms)
            self.spent += time.perf_counter() - began
        return next(iter(self.seconds.get(case) or forms))


_in_use = ContextVar[Timings | None]("timings", default=None)


def attend(call: Call) -> mx.array:
    forms, timings = forms_for(call), _in_use.get()
    return FORMS[timings.choose(call, forms) if timings and forms[1:] else forms[0]](call)


def _case(call: Call, forms: tuple[str, ...]) -> Case:
    (rows, heads, width, size), (_, key_heads, length, _) = call.queries.shape, call.key_shape
    mask = "masked" if isinstance(call.mask, mx.array) else "causal"
    if call.ends and sum(call.ends) < _MOSTLY_FILLED * rows * length:
        mask = "padded"
    rows, width, length = (
        4 ** (((each - 1).bit_length() + 1) // 2) for each in (rows, width, max(length, _LEAST_LENGTH))
    )
    return Case(forms, (heads, key_heads, size), rows, width, length, mask)


def _time_forms(call: Call, forms: tuple[str, ...]) -> dict[str, float]:
    """Leaves out any form that fails or gives another result, as a device's kernel may have a fault."""
    seconds, expected = {}, FORMS[forms[0]](call)
    for name in forms:
        with optional(f"attention in the form '{name}'"):
            # This also compiles its kernels.
            result = expected if name == forms[0] else FORMS[name](call)
            require_same(result, expected, "its result differs", half_precision=result.itemsize == 2)
            seconds[name] = first = _time(FORMS[name], call, range(1, 2))
            if first < _SLOW_SECONDS:
                run = _RUN if first < _QUICK_SECONDS else 1
                seconds[name] = min(_time(FORMS[name], call, range(at, at + run)) for at in (2, 2 + run))
    return dict(sorted(seconds.items(), key=lambda each: each[1] * (1 if each[0] == forms[0] else _MARGIN)))


def _time(form: Form, call: Call, cuts: range) -> float:
    """Each call has a length of its own, as in real passes: CUDA's kernel is slow for a new length."""
    calls = [_shortened(call, cut) for cut in cuts]
    mx.eval(calls)
    began, output = time.perf_counter(), call.queries
    for each in calls:  # one after the other, as layers are
        output = form(each._replace(queries=mx.depends(each.queries, output)))
    mx.eval(output)
    return (time.perf_counter() - began) / len(calls)


def _shortened(call: Call, tokens: int) -> Call:
    """Without its first tokens, and with only the last queries of a chunk."""
    shortest = min(call.ends) if call.ends else call.key_shape[2]
    tokens = min(tokens, shortest - 1)
    part = call.part(slice(None), slice(max(tokens - shortest, -_MOST_QUERIES), None), slice(tokens, None))
    return part._replace(ends=call.ends and [end - tokens for end in call.ends], window=call.window)
