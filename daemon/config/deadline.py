"""Reads that give up. A dead network share, or a folder that macOS guards, can block a read for ever."""

import errno
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_SECONDS = 20  # a disk that sleeps has woken by then
_stuck: dict[tuple[object, Path], Future[Any]] = {}


def read_in_time(read: Callable[[Path], T], path: Path) -> T:
    """Raises TimeoutError, an OSError. While that read is still stuck, later ones fail at once."""
    key = read, path
    if key not in _stuck or _stuck[key].done():
        result: Future[T] = Future()
        thread = threading.Thread(target=_run, args=(read, path, result), daemon=True)  # never joined at exit
        thread.start()
        thread.join(_SECONDS)
        if result.done():
            _stuck.pop(key, None)
            return result.result()
        _stuck[key] = result
    raise TimeoutError(errno.ETIMEDOUT, "it does not answer", str(path))


def _run(read: Callable[[Path], T], path: Path, result: Future[T]) -> None:
    try:
        result.set_result(read(path))
    except Exception as error:
        result.set_exception(error)
