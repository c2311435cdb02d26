"""Work that is too slow for a worker's loop, such as tokenizing. Only the main thread calls this module."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum, auto
from typing import TypeVar

from ...protocol.cancellation import run_cancellable
from ...protocol.generation import Chat, Prompt
from .link import Link

T = TypeVar("T")

# A step lets go of the GIL at each wait for MLX. Beside a template, getting it back takes 5 ms by default.
_SWITCH_SECONDS = 0.001
_BULK_MESSAGES = 1000  # the slowest known template renders these in 0.3 s


class Lane(Enum):
    """Each has a queue and threads of its own, so no amount of work in one delays another."""

    TEXT = auto()
    BULK = auto()  # long texts to count or tokenize, and conversations that may be slow to render
    IMAGES = auto()
    GRAMMARS = auto()


# Several threads, so that one long prompt holds up no other. Those for images and grammars mostly wait for a
# child process, in which their requests take turns.
_THREADS = {Lane.TEXT: 4, Lane.BULK: 2, Lane.IMAGES: 16, Lane.GRAMMARS: 16}


def lane_for(prompt: Prompt, needs_grammar: bool = False) -> Lane:
    if isinstance(prompt, Chat) and any(message.images for message in prompt.messages):
        return Lane.IMAGES
    if needs_grammar:
        return Lane.GRAMMARS
    return Lane.BULK if isinstance(prompt, Chat) and len(prompt.messages) > _BULK_MESSAGES else Lane.TEXT


class Background:
    """Runs one piece of work for each request at a time."""

    def __init__(self, link: Link, fail: Callable[[int, Exception], None]) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._link, self._fail = link, fail
        self._lanes = {lane: ThreadPoolExecutor(count, lane.name.lower()) for lane, count in _THREADS.items()}
        self._pending: dict[int, threading.Event] = {}  # set to cancel the work

    def __len__(self) -> int:
        return len(self._pending)

    def run(
        self, request: int, work: Callable[[], T], then: Callable[[T], None], lane: Lane = Lane.TEXT
    ) -> None:
        """`then` gets the result on the main thread. If either raises, the request fails."""

        def finish(future: Future[T]) -> None:
            if self._pending.pop(request, None) is None:
                return  # cancelled
            try:
                then(future.result())
            except Exception as error:
                self._fail(request, error)

        cancelled = self._pending[request] = threading.Event()
        self._link.offload(self._lanes[lane], lambda: run_cancellable(work, cancelled), finish)

    def cancel(self, request: int) -> None:
        """Work that has started stops at its next `raise_if_cancelled`."""
        if cancelled := self._pending.pop(request, None):
            cancelled.set()

    def close(self) -> None:
        for threads in self._lanes.values():
            threads.shutdown(wait=False, cancel_futures=True)
