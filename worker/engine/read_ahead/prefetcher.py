"""Watches a worker's chats end, and hands the scheduler their next prompts when it has nothing else to do."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from ....protocol.cancellation import run_cancellable
from ....protocol.errors import RequestError
from ....protocol.events import Delta, Failed, Finished, Piece, RequestEvent
from ....protocol.generation import Chat, Generation, Message
from ...runtime.link import Link
from ..scheduler.scheduler import Scheduler
from ..sequence import PREFETCH_ID, Request
from .next_turn import fingerprint, likely_echoes, next_prompt, reply_message

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.1  # a program sends its next request sooner than this, and so never waits behind a chunk
_MOST_PENDING = 8  # a busy worker prefetches only for its latest chats, whose prefixes are still in memory


@dataclass(eq=False)
class _Turn:
    generation: Generation
    chat: Chat
    context: int
    fingerprint: list[int]  # of all that its reply follows
    pieces: list[Piece] = field(default_factory=list)


class NextTurnPrefetcher:
    def __init__(
        self,
        scheduler: Scheduler,
        link: Link,
        prepare: Callable[[int, Generation, int], tuple[Request, object]],
    ) -> None:
        """`prepare` takes a request's id, its generation and its context, and runs on another thread."""
        self._scheduler, self._link, self._prepare = scheduler, link, prepare
        self._running: dict[int, _Turn] = {}  # by request
        self._pending: deque[tuple[_Turn, Message]] = deque(maxlen=_MOST_PENDING)  # the last goes first
        self._current: tuple[_Turn, Message] | None = None  # being rendered or prefilled
        self._rendering: threading.Event | None = None  # set to call it off
        self._thread = ThreadPoolExecutor(1, "read-ahead")

    def _interrupt(self) -> None:
        """The current prefetch keeps its place, and will carry on from what it has cached."""
        if self._rendering:
            self._rendering.set()
        if self._current and (self._rendering or PREFETCH_ID in self._scheduler.queue.requests):
            self._pending.append(self._current)
        self._current = self._rendering = None
        self._scheduler.cancel(PREFETCH_ID)

    def arrived(self, request: int, generation: Generation, context: int) -> None:
        self._interrupt()
        chat = generation.prompt
        if not generation.read_ahead or not isinstance(chat, Chat):
            return
        turn = _Turn(generation, chat, context, fingerprint(generation, chat))
        for earlier, echo in list(self._pending):
            if turn.fingerprint[: len(earlier.fingerprint)] == earlier.fingerprint:
                self._pending.remove((earlier, echo))  # this request continues that reply, or replaces it
        # Which of several choices will come back is unknown, and a resumed reply's start was not seen here.
        if generation.choices == 1 and not generation.resume:
            self._running[request] = turn

    def forget(self, request: int) -> None:
        self._running.pop(request, None)

    def observe(self, events: list[RequestEvent], idle: bool) -> None:
        """Called after every step, with all of its events."""
        for event in events:
            if not (turn := self._running.get(event.id)):
                continue
            if type(event) is Delta:
                turn.pieces += event.pieces
            elif isinstance(event, Finished | Failed):
                self.forget(event.id)
                if isinstance(event, Finished):
                    reply, turn.pieces = reply_message(turn.chat, turn.pieces), []
                    self._pending += [(turn, echo) for echo in reversed(likely_echoes(reply))]
        if idle and not self._rendering:
            self._render_next()

    def _render_next(self) -> None:
        self._current = self._pending.pop() if self._pending else None
        if not self._current:
            return
        (turn, reply), called_off = self._current, threading.Event()

        def prepare(generation: Generation) -> Request:
            return self._prepare(PREFETCH_ID, generation, turn.context)[0]

        def render() -> Request:
            called_off.wait(_QUIET_SECONDS)
            return run_cancellable(
                lambda: next_prompt(turn.generation, turn.chat, reply, prepare), called_off
            )

        def submit(rendered: Future[Request]) -> None:
            if called_off.is_set():
                return
            self._rendering = None
            if error := rendered.exception():
                if not isinstance(error, RequestError):  # such as a full context, which the client will meet
                    log.warning("a chat's next turn could not be rendered: %s", type(error).__name__)
            else:
                self._scheduler.add(rendered.result())

        self._rendering = called_off
        self._link.offload(self._thread, render, submit)

    def close(self) -> None:
        self._interrupt()
        self._thread.shutdown(wait=False, cancel_futures=True)
