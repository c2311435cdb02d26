"""Lets work on a background thread learn that its request has ended, since nothing can stop a thread."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def run_cancellable(work: Callable[[], T], cancelled: threading.Event) -> T:
    """Once `cancelled` is set, `raise_if_cancelled` raises anywhere within `work`."""
    context = copy_context()
    context.run(_cancelled.set, cancelled)
    return context.run(work)


def raise_if_cancelled() -> None:
    """Call between the pieces of any long work on a request's input."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise CancelledError
