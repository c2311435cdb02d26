"""Follows a worker's chats, and hands the scheduler their next prompts when there is nothing else to do."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from ...protocol.errors import RequestError
from ...protocol.events import Delta, Failed, Finished, Piece, RequestEvent
from ...protocol.generation import Chat, Generation, Message
from ..link import Link
from ..scheduler.idle import IdleReader
from ..scheduler.sequence import Request
from .clients import Clients, Turn
from .next_turn import next_prompt, reply_message

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.1  # a program sends its next request sooner than this, and so never waits behind a chunk
_MOST_PENDING = 8
_NO_ID = -1


@dataclass(eq=False)
class _Exchange:
    generation: Generation
    chat: Chat
    context: int
    turn: Turn
    came_back: bool
    pieces: list[Piece] = field(default_factory=list)


class ChatFollower:
    def __init__(
        self,
        reader: IdleReader,
        link: Link,
        prepare: Callable[[int, Generation, int], tuple[Request, object]],
    ) -> None:
        """`prepare` takes a request's id, its generation and its context, and runs on another thread."""
        self._reader, self._link, self._prepare = reader, link, prepare
        self._clients = Clients()
        self._running: dict[int, _Exchange] = {}  # by request
        self._pending: deque[tuple[_Exchange, Message]] = deque(maxlen=_MOST_PENDING)  # the next is last
        self._current: tuple[_Exchange, Message] | None = None  # being rendered or read
        self._rendering: threading.Event | None = None  # set to call it off
        self._thread = ThreadPoolExecutor(1, "read-ahead")

    @property
    def has_work(self) -> bool:
        return bool(self._pending or self._current)

    def _interrupt(self) -> None:
        """What was being read keeps its turn, and will carry on where it stopped."""
        if self._rendering:
            self._rendering.set()
        if self._current and (self._rendering or self._reader.reading):
            self._pending.append(self._current)
        self._current = self._rendering = None
        self._reader.stop()

    def arrived(self, request: int, generation: Generation, context: int) -> None:
        self._interrupt()
        chat = generation.prompt
        # Which of several choices will come back is unknown, and a resumed reply's start was not seen here.
        if (
            generation.read_ahead
            and isinstance(chat, Chat)
            and generation.choices == 1
            and not generation.resume
        ):
            turn = Turn.of(generation, chat)
            for outdated in [
                each for each in self._pending if each[0].turn.key in (turn.key, turn.earlier_key)
            ]:
                self._pending.remove(outdated)
            came_back = self._clients.came_back(generation.client, turn)
            self._running[request] = _Exchange(generation, chat, context, turn, came_back)

    def forget(self, request: int) -> None:
        self._running.pop(request, None)

    def observe(self, events: list[RequestEvent], idle: bool) -> None:
        """Called after every step, with all of its events."""
        for event in events if self._running else ():
            if not (exchange := self._running.get(event.id)):
                continue
            if type(event) is Delta:
                exchange.pieces += event.pieces
            elif isinstance(event, Finished | Failed):
                self.forget(event.id)
                if isinstance(event, Finished):
                    reply, exchange.pieces = reply_message(exchange.chat, exchange.pieces), []
                    client = exchange.generation.client
                    echoes = self._clients.echoes(client, exchange.turn, reply, exchange.came_back)
                    self._pending += [(exchange, echo) for echo in reversed(echoes)]
        if idle and not self._rendering:
            self._render_next()

    def _render_next(self) -> None:
        self._current = self._pending.pop() if self._pending else None
        if not self._current:
            return
        (exchange, reply), called_off = self._current, threading.Event()

        def prepare(generation: Generation) -> Request:
            if called_off.is_set():  # rendering holds the GIL, which the request that has arrived needs
                raise CancelledError
            return self._prepare(_NO_ID, generation, exchange.context)[0]

        def render() -> Request:
            called_off.wait(_QUIET_SECONDS)
            return next_prompt(exchange.generation, exchange.chat, reply, prepare)

        def read(rendered: Future[Request]) -> None:
            if called_off.is_set():
                return
            self._rendering = None
            if error := rendered.exception():
                if not isinstance(error, RequestError):  # such as a full context, which the client will meet
                    log.warning("a chat's next turn could not be rendered: %s", type(error).__name__)
            else:
                self._reader.read(rendered.result())

        self._rendering = called_off
        self._link.offload(self._thread, render, read)

    def close(self) -> None:
        self._interrupt()
        self._thread.shutdown(wait=False, cancel_futures=True)
