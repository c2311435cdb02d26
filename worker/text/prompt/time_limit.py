"""Stops a template that runs too long, or whose request has ended."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ....protocol.cancellation import raise_if_cancelled

# The thread's CPU clock is a system call, so it is read only when this much has passed on the wall clock.
_CHECK_SECONDS = 0.005


class _Limit:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.deadline, self.next_check = seconds, time.thread_time() + seconds, 0.0


_limit: ContextVar[_Limit | None] = ContextVar("limit", default=None)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """`seconds` is CPU time, so a busy Mac refuses nothing more."""
    token = _limit.set(_Limit(seconds))
    try:
        yield
    finally:
        _limit.reset(token)


def check_time(*_filter_arguments: object) -> None:
    limit = _limit.get()
    if limit and (now := time.monotonic()) >= limit.next_check:
        limit.next_check = now + _CHECK_SECONDS
        raise_if_cancelled()
        if time.thread_time() > limit.deadline:
            raise TimeoutError(f"it takes more than {limit.seconds:.1f} s")
