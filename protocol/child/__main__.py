"""The child's side: reads pickled calls from standard input, and writes their outcomes to standard output."""

import os
import pickle
import queue
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from ..heap import limit_thread_heaps, release_soon

_IDLE_SECONDS = 300  # then the child exits, and the next call starts another

Call = tuple[Callable[[], Any], float]  # a function with its arguments, and the CPU seconds that it may take


def _receive(calls: "queue.SimpleQueue[Call]") -> None:
    """On a thread, so that the parent's death, which closes the pipe, ends the child even during a call."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    except EOFError:
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)


def _answer(call: Call, replies: BinaryIO) -> None:
    function, seconds = call
    signal.setitimer(signal.ITIMER_PROF, seconds)  # the kernel ends the process, even if it holds the GIL
    try:
        outcome = function(), None
    except Exception as error:
        outcome = None, error.with_traceback(None)  # the frames would keep their memory
    signal.setitimer(signal.ITIMER_PROF, 0)
    pickle.dump(outcome, replies, pickle.HIGHEST_PROTOCOL)
    replies.flush()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the daemon decides
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit_thread_heaps()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints goes to the log
    calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(calls,), daemon=True).start()
    with suppress(queue.Empty):
        while True:
            _answer(calls.get(timeout=_IDLE_SECONDS), replies)
            release_soon()
    os._exit(0)  # an orderly exit would wait for the thread that reads standard input


if __name__ == "__main__":
    main()
