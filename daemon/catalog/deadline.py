"""Reads that give up. A dead network share, or a folder that macOS guards, can block a read for ever."""

import errno
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

SECONDS = 20  # a disk that sleeps has woken by then
_stuck: dict[tuple[object, Path], Future[Any]] = {}


def read_in_time(read: Callable[[Path], T], path: Path) -> T:
    """Raises TimeoutError, an OSError. While that read is still stuck, later ones fail at once."""
    key = read, path
    if key not in _stuck or _stuck[key].done():
        result = in_own_thread(partial(read, path))
        wait([result], SECONDS)
        if result.done():
            _stuck.pop(key, None)
            return result.result()
        _stuck[key] = result
    raise TimeoutError(errno.ETIMEDOUT, "it does not answer", str(path))


def in_own_thread(read: Callable[[], T]) -> Future[T]:
    """A pool's threads could all be taken by one dead disk, and would be waited for at exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(read())
        except Exception as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()  # a read cannot be cancelled
    threading.Thread(target=run, daemon=True).start()
    return result
