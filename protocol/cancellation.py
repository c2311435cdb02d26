"""Lets work on a background thread learn that its request has ended, since nothing can stop a thread."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import TypeVar

from .heap import release_soon

T = TypeVar("T")

_LARGE_WORK_SECONDS = 0.1  # quicker work cannot have touched much memory

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def run_cancellable(work: Callable[[], T], cancelled: threading.Event) -> T:
    """Once `cancelled` is set, `raise_if_cancelled` raises within `work`. Its memory is then given back."""
    began, token = time.monotonic(), _cancelled.set(cancelled)
    try:
        raise_if_cancelled()
        return work()
    finally:
        _cancelled.reset(token)
        if time.monotonic() - began > _LARGE_WORK_SECONDS:
            release_soon()


def raise_if_cancelled() -> None:
    """Call between the pieces of any long work on a request's input."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise CancelledError
