"""The parent's side: starts a child, hands it calls, and kills it when one is cancelled or takes too much.

The child is a fresh interpreter, because a fork of a process that uses Metal is unsafe. Its memory is watched
from here, because macOS does not enforce `RLIMIT_AS`.
"""

import asyncio
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from multiprocessing import connection
from subprocess import PIPE
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import psutil

from ..cancellation import raise_if_cancelled, run_cancellable

T = TypeVar("T")
Args = TypeVarTuple("Args")

_COMMAND = (sys.executable, "-P", "-m", str(__package__))
_WATCH_SECONDS = 0.005  # a process can touch about 20 MB of new memory in this time
_QUEUED_WATCH_SECONDS = 0.05
_IDLE_BYTES = 80_000_000  # a child that holds more after a call is ended, which returns all of its memory


class ChildFailed(Exception):
    """The child was killed, or crashed. The message completes a sentence: "takes more than 2 s"."""


class Limits(NamedTuple):
    cpu_seconds: float  # not wall time, so a busy Mac refuses nothing more
    max_bytes: int


class ChildProcess:
    """Runs calls one at a time, in the order of their arrival. Safe on many threads.

    The process starts with the first call and stays a while, so later calls cost only their pickling. A
    function is sent by name, so the child imports its module: keep MLX and transformers out of that.
    """

    def __init__(self, cpu_seconds: float, max_bytes: int) -> None:
        self._limits = Limits(cpu_seconds, max_bytes)  # of a call that names none
        self._thread = ThreadPoolExecutor(1, "child")  # the only one that touches the process
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, function: Callable[[*Args], T], *arguments: *Args, limits: Limits | None = None) -> T:
        """Raises the function's exception, `ChildFailed`, or `CancelledError` if the request ends."""
        call = partial(function, *arguments)
        future = self._thread.submit(copy_context().run, self._call, call, limits or self._limits)
        while not wait([future], _QUEUED_WATCH_SECONDS).done:
            raise_if_cancelled()
        return future.result()

    async def run_async(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        """Like `run`, for the daemon. Cancelling the task ends the call."""
        work, cancelled = partial(self._call, partial(function, *arguments), self._limits), threading.Event()
        try:
            return await asyncio.wrap_future(self._thread.submit(run_cancellable, work, cancelled))
        finally:
            cancelled.set()

    def _call(self, call: Callable[[], T], limits: Limits) -> T:
        raise_if_cancelled()
        is_new = self._process is None
        # With `close_fds` Python would fork before it executes. Our descriptors close on execution anyway.
        self._process = self._process or subprocess.Popen(_COMMAND, stdin=PIPE, stdout=PIPE, close_fds=False)
        try:
            result, error = _exchange(self._process, call, limits)
            if _resident_bytes(self._process) > _IDLE_BYTES:
                self._kill()
        except (EOFError, BrokenPipeError, pickle.UnpicklingError, psutil.NoSuchProcess):
            if self._kill() == -signal.SIGPROF:
                raise ChildFailed(f"takes more than {limits.cpu_seconds:g} s") from None
            if is_new:
                raise ChildFailed("crashed the process that ran it") from None
            return self._call(call, limits)  # the process may have ended before this call
        except BaseException:
            self._kill()
            raise
        if error:
            raise error
        return result

    def _kill(self) -> int:
        """Returns the exit status, which tells of an earlier death."""
        process, self._process = self._process, None
        assert process
        with suppress(BrokenPipeError), process:  # leaving closes its pipes
            process.kill()
        return process.wait()


def _exchange(process: subprocess.Popen[bytes], call: Callable[[], Any], limits: Limits) -> Any:
    assert process.stdin and process.stdout
    pickle.dump((call, limits.cpu_seconds), process.stdin, pickle.HIGHEST_PROTOCOL)
    process.stdin.flush()
    while not connection.wait([process.stdout.fileno()], _WATCH_SECONDS):
        raise_if_cancelled()
        if _resident_bytes(process) > limits.max_bytes:
            raise ChildFailed(f"takes more than {limits.max_bytes / 1e6:,.0f} MB of memory")
    return pickle.load(process.stdout)


def _resident_bytes(process: subprocess.Popen[bytes]) -> int:
    return psutil.Process(process.pid).memory_info().rss
