"""Work that is too slow for a worker's loop, such as tokenizing. Only the main thread calls this module."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ..protocol.cancellation import run_cancellable
from .link import Link

T = TypeVar("T")

_THREADS = 4  # so that one long prompt or hard grammar holds up no other
# A step lets go of the GIL at each wait for MLX. Beside a template, getting it back takes 5 ms by default.
_SWITCH_SECONDS = 0.001


class Background:
    """Runs one piece of work for each request at a time."""

    def __init__(self, link: Link, fail: Callable[[int, Exception], None]) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._link, self._fail = link, fail
        self._threads = ThreadPoolExecutor(_THREADS, "background")
        self._bulk_thread = ThreadPoolExecutor(1, "bulk")
        self._pending: dict[int, tuple[Future[Any], threading.Event]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, request: int) -> bool:
        return request in self._pending

    def run(self, request: int, work: Callable[[], T], then: Callable[[T], None], bulk: bool = False) -> None:
        """`then` gets the result on the main thread. If either raises, the request fails.

        Bulk work has a queue and a thread of its own, so no amount of it delays the rest.
        """

        def finish(future: Future[T]) -> None:
            if self._pending.pop(request, None) is None:
                return  # cancelled
            try:
                then(future.result())
            except Exception as error:
                self._fail(request, error)

        threads = self._bulk_thread if bulk else self._threads
        cancelled = threading.Event()
        future = self._link.offload(threads, lambda: run_cancellable(work, cancelled), finish)
        self._pending[request] = future, cancelled

    def cancel(self, request: int) -> None:
        """Work that has started stops at its next `raise_if_cancelled`."""
        if request in self._pending:
            future, cancelled = self._pending.pop(request)
            future.cancel()
            cancelled.set()

    def close(self) -> None:
        for threads in (self._threads, self._bulk_thread):
            threads.shutdown(wait=False, cancel_futures=True)
