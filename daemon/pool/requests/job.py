"""A request while the pool has it. It ends exactly once, and may see several worker processes before then."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec.structs import replace

from ....protocol.commands import Command, Query
from ....protocol.errors import RequestError
from ....protocol.events import Answer, Embedded, Failed, Ranked, RequestEvent, Usage
from ...catalog.catalog import ServedModel
from ..records import Phase, RequestRecord, RunningRequest

T = TypeVar("T")

_tickets = itertools.count(1)


class Job:
    operation = "load"
    choices = 1

    def __init__(self, model: ServedModel, keep_alive: float | None) -> None:
        self.id = secrets.token_hex(12)
        self.model = model
        self.keep_alive = keep_alive
        self.ticket = 0  # its id on the wire. Each attempt has its own, so late events of an old one are lost
        self.crashes = 0
        self.files: str | None = None  # the stamp of the files that its last attempt ran on
        self.outcome: str | None = None
        self.leave: Callable[[Job, bool], None] | None = None  # set by the worker that has it
        self.arrived = time.monotonic()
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
        return self._command()

    def deliver(self, event: RequestEvent) -> None:
        raise NotImplementedError

    def fail(self, error: RequestError, outcome: str | None = None) -> None:
        raise NotImplementedError

    def end(self, outcome: str, *, by_worker: bool = False) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._detach(cancel=not by_worker)

    def usage(self) -> Usage:
        return Usage()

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

    def _command(self) -> Command | None:
        raise NotImplementedError

    def phase(self) -> Phase:
        return "prefill" if self.ticket else "queued"

    def _computed_tokens(self) -> int:
        return 0

    def _age(self) -> float:
        return time.monotonic() - self.arrived

    def _detach(self, *, cancel: bool) -> None:
        leave, self.leave = self.leave, None
        if leave:
            leave(self, cancel)


class _Awaited(Job, Generic[T]):
    """A job with a single result."""

    def __init__(self, model: ServedModel, keep_alive: float | None) -> None:
        super().__init__(model, keep_alive)
        self.result: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def fail(self, error: RequestError, outcome: str | None = None) -> None:
        self.end(outcome or error.fault.value)
        if not self.result.done():
            self.result.set_exception(error)

    def _succeed(self, value: T) -> None:
        self.end("ok", by_worker=True)
        if not self.result.done():
            self.result.set_result(value)


class LoadJob(_Awaited[None]):
    """Waits for the model to be loaded."""

    def _command(self) -> None:
        self._succeed(None)


class QueryJob(_Awaited[Answer]):
    def __init__(self, model: ServedModel, keep_alive: float | None, query: Query) -> None:
        super().__init__(model, keep_alive)
        self.operation = type(query).__name__.lower()
        self._query = query
        self._usage = Usage()

    def deliver(self, event: RequestEvent) -> None:
        if isinstance(event, Failed):
            self.fail(RequestError(event.message, event.fault))
        elif isinstance(event, Answer):
            if isinstance(event, Embedded | Ranked):
                self._usage.prompt_tokens = event.prompt_tokens
            self._succeed(event)

    def usage(self) -> Usage:
        return self._usage

    def _command(self) -> Query:
        return replace(self._query, id=self.ticket)
