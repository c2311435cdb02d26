"""A request while the pool has it. It ends exactly once, and may see several worker processes before then."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable

from msgspec.structs import replace

from ....protocol.commands import Command, Load
from ....protocol.errors import RequestError
from ....protocol.events import Answer, Embedded, Failed, Ranked, RequestEvent, Usage
from ...catalog.catalog import ServedModel
from ..records import Phase, RequestRecord, RunningRequest

_tickets = itertools.count(1)


class Job:
    """Gets one answer, where `Stream` and `Transcript` get many. A `Load` only waits for its model."""

    choices = 1

    def __init__(self, model: ServedModel, keep_alive: float | None, command: Command) -> None:
        self.id = secrets.token_hex(12)
        self.model, self.keep_alive = model, keep_alive
        self.operation = type(command).__name__.lower()
        self.ticket = 0  # its id on the wire. Each attempt has its own, so late events of an old one are lost
        self.crashes = 0
        self.files: str | None = None  # the stamp of the files that its last attempt ran on
        self.outcome: str | None = None
        self.answer: Answer | None = None
        self.leave: Callable[[Job, bool], None] | None = None  # set by the queue that has it
        self.arrived = time.monotonic()
        self._command = command  # as the next attempt sends it
        self._usage = Usage()
        self._error: RequestError | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._queue_seconds: float | None = None
        self._first_token_seconds: float | None = None
        self._attempts = 0

    @property
    def begun(self) -> bool:
        """Whether it has ever been sent to a worker process."""
        return self._attempts > 0

    def move_to(self, model: ServedModel) -> None:
        self._detach(cancel=False)
        self.model = model

    def begin_attempt(self) -> Command | None:
        """What to send to a worker that is ready. None if being ready was all that was asked."""
        self.ticket = next(_tickets)
        self._attempts += 1
        if self._queue_seconds is None:
            self._queue_seconds = self._age()
        return None if isinstance(self._command, Load) else replace(self._command, id=self.ticket)

    def deliver(self, event: RequestEvent) -> None:
        if isinstance(event, Failed):
            self.fail(RequestError(event.message, event.fault))
        elif isinstance(event, Answer):
            if isinstance(event, Embedded | Ranked):
                self._usage.prompt_tokens = event.prompt_tokens
            self.answer = event
            self.end("ok", by_worker=True)

    def fail(self, error: RequestError, outcome: str | None = None) -> None:
        if self.outcome is None:
            self._error = error
            self.end(outcome or error.fault.value)

    def end(self, outcome: str, *, by_worker: bool = False) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._detach(cancel=not by_worker)
            self._wake()

    async def ended(self) -> None:
        """Raises the error that ended it, if one did."""
        while self.outcome is None:
            await self._wait()
        if self._error:
            raise self._error

    def close(self) -> None:
        """Its reader has left."""
        self.end("cancelled")

    def usage(self) -> Usage:
        return self._usage

    def phase(self) -> Phase:
        return "prefill" if self.ticket else "queued"

    def snapshot(self, waiting_for: str | None) -> RunningRequest:
        usage = self.usage()
        return RunningRequest(
            id=self.id,
            model=self.model.name,
            operation=self.operation,
            phase=("paused" if usage.completion_tokens else "queued") if waiting_for else self.phase(),
            waiting_for=waiting_for,
            seconds=self._age(),
            prompt_tokens=usage.prompt_tokens,
            computed_tokens=self._computed_tokens(),
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
        )

    def record(self) -> RequestRecord:
        assert self.outcome
        return RequestRecord(
            id=self.id,
            model=self.model.name,
            operation=self.operation,
            outcome=self.outcome,
            choices=self.choices,
            usage=self.usage(),
            seconds=self._age(),
            queue_seconds=self._age() if self._queue_seconds is None else self._queue_seconds,
            first_token_seconds=self._first_token_seconds,
            resumes=max(0, self._attempts - 1),
        )

    def _computed_tokens(self) -> int:
        return 0

    def _age(self) -> float:
        return time.monotonic() - self.arrived

    def _detach(self, *, cancel: bool) -> None:
        leave, self.leave = self.leave, None
        if leave:
            leave(self, cancel)

    def _wait(self) -> asyncio.Future[None]:
        """For the next `_wake`. A bare future, since a stream waits once for every token."""
        self._reader = self._loop.create_future()
        return self._reader

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
