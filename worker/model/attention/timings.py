"""Picks the fastest form for each kind of call, by timing the forms while the worker is idle.

A pass only notes the shapes of a new kind, so no request waits for a timing, and only kinds that occur are
timed. A timing runs no collective and every form gives the same result, so each rank chooses for itself.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import mlx.core as mx

from ..device import ON_GPU, ON_METAL
from ..hooks.guard import optional, require_same
from .forms import FORMS, Call, Form, forms_for
from .samples import Sample, shortened

_LEAST_LENGTH = 256  # shorter contexts are one kind, as their time is all in launching kernels
_MOSTLY_FILLED = 0.75  # of a batch's keys, where the rest are padding
# A call that is quicker than this is timed in runs of several, or waiting for the device would be most of it.
_QUICK_SECONDS, _RUN = 0.002, 6
_SLOW_SECONDS = 0.02  # a slower call is timed only once, as the machine's noise is small beside it
_MARGIN = 1.1  # a later form must beat the first by more than a timing's noise
# A form that has twice been so many times slower than the best is not timed again. On CUDA the fused kernel
# is, for several queries, and timing it took up to 2 s for each kind.
_HOPELESS = 100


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


class _Untimed(NamedTuple):
    sample: Sample
    forms: list[str]  # those that are still to time
    seconds: dict[str, float]


class Timings:
    def __init__(self, known: Timed | None = None, remember: Callable[[Timed], None] | None = None) -> None:
        self.seconds, self._remember = dict(known or ()), remember
        self.untimed: dict[Case, _Untimed] = {}

    @property
    def report(self) -> dict[str, dict[str, float]]:
        cases = sorted([*self.seconds, *self.untimed], key=lambda case: case[1:])
        return {str(case): self.seconds.get(case, {}) for case in cases}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Outside this, as in the checks at load, every call takes its first form."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def choose(self, call: Call, forms: tuple[str, ...]) -> str:
        case = _case(call, forms)
        if case in self.seconds:
            return next(iter(self.seconds[case]))
        if case not in self.untimed:
            self.untimed[case] = _Untimed(Sample.of(call), list(forms), {})
        return _likeliest(call, forms)

    def time_next(self, free_bytes: int) -> None:
        """Time one form of one kind, which is all that a request that arrives meanwhile waits for.

        A form that fails or gives another result is left out, as a device's kernel may have a fault. A kind
        for which there is no memory is forgotten until it next occurs.
        """
        if not self.untimed:  # one rank of a split may remember more than another
            return
        case, (sample, forms, seconds) = next(iter(self.untimed.items()))
        if sample.nbytes > free_bytes:
            del self.untimed[case]
            return
        name, hopeless = forms.pop(0), self._hopeless(case.width > 1)
        first = next((each for each in case.forms if each not in hopeless), name)
        if name not in hopeless:
            with optional(f"attention in the form '{name}'"):
                seconds[name] = _time_form(FORMS[name], FORMS[first], sample.call())
        if not forms:
            del self.untimed[case]
            order = sorted(seconds, key=lambda each: seconds[each] * (1 if each == first else _MARGIN))
            self.seconds[case] = {each: seconds[each] for each in order} or {first: 0.0}
            if self._remember:
                self._remember(list(self.seconds.items()))

    def _hopeless(self, several_queries: bool) -> set[str]:
        alike = [each for case, each in self.seconds.items() if (case.width > 1) == several_queries]
        lost = Counter(name for each in alike for name in each if each[name] > _HOPELESS * min(each.values()))
        return {name for name, times in lost.items() if times > 1}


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


def _likeliest(call: Call, forms: tuple[str, ...]) -> str:
    """The form for a kind that is not timed yet: what wins on a CPU and on CUDA, and on Metal the first."""
    (rows, _, width, _), length = call.queries.shape, call.key_shape[2]
    if ON_METAL or "product" not in forms or (width == 1 and (ON_GPU or length <= _LEAST_LENGTH)):
        return forms[0]
    much_padding = "product by row" in forms and sum(call.ends or ()) < rows * (length - _LEAST_LENGTH)
    return "product by row" if much_padding and not ON_GPU else "product"


def _time_form(form: Form, reference: Form, call: Call) -> float:
    result = form(call)  # this also compiles its kernels
    require_same(result, reference(call), "its result differs", half_precision=result.itemsize == 2)
    if (first := _time(form, call, range(1, 2))) > _SLOW_SECONDS:
        return first
    run = _RUN if first < _QUICK_SECONDS else 1
    return min(_time(form, call, range(at, at + run)) for at in (2, 2 + run))


def _time(form: Form, call: Call, cuts: range) -> float:
    """Each call has a length of its own, as in real passes: CUDA's kernel is slow for a new length."""
    calls = [shortened(call, cut) for cut in cuts]
    mx.eval(calls)
    began, output = time.perf_counter(), call.queries
    for each in calls:  # one after the other, as layers are
        output = form(each._replace(queries=mx.depends(each.queries, output)))
    mx.eval(output)
    return (time.perf_counter() - began) / len(calls)
