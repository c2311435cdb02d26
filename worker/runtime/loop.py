"""The loop of a worker process, whatever kind of model it holds."""

import math
import time
from concurrent.futures import Future
from typing import Any, Protocol

from ...protocol.commands import Command, SetBudget
from ...protocol.events import Accepted, ModelInfo, RequestEvent, Stats, Update
from ...protocol.heap import release_soon
from .link import Link

_STATS_SECONDS = 0.5
# A step waits for new requests to be prepared, for up to this share of the last step's time. Beside a long
# prompt, that saves a short one a whole chunk.
_WAIT_SHARE = 0.1
# A burst of more requests than this is not waited for. The wait would split it over more passes, which made
# bursts up to a tenth slower.
_MOST_AWAITED = 4
_SHORTEST_POLL = 0.001  # seconds, as ZeroMQ counts in milliseconds


class Service(Protocol):
    info: ModelInfo
    events: list[RequestEvent]  # the loop sends and empties them

    def handle(self, command: Command) -> None: ...

    def step(self) -> bool:
        """Do a bounded amount of work. False if there was none to do."""
        ...

    def stats(self) -> Stats: ...

    def close(self) -> None: ...


class Loop:
    def __init__(self, service: Service, link: Link) -> None:
        self._service, self._link = service, link
        self._busy, self._step_seconds = False, 0.0
        self._stats_due, self._granted = 0.0, math.inf

    def turn(self) -> None:
        """Take in commands, run one step, and report its events."""
        earlier = self._link.offloaded.copy()
        self._receive(0 if self._busy else _STATS_SECONDS)
        if self._busy:
            self._wait_for(self._link.offloaded - earlier)
            self._report_answers()
        began, was_busy = time.monotonic(), self._busy
        self._busy = self._service.step()
        self._step_seconds = time.monotonic() - began
        if was_busy and not self._busy:
            release_soon()
        # The pool hears at once of what may change the need for memory: a new request, or a stall.
        has_news = bool(self._accepted()) or not (self._busy and was_busy)
        self._report(has_news or time.monotonic() >= self._stats_due)

    def _receive(self, timeout: float) -> None:
        for command in self._link.receive(timeout):
            self._service.handle(command)
            if isinstance(command, SetBudget):
                self._stats_due, self._granted = 0.0, command.memory_budget

    def _wait_for(self, preparing: set[Future[Any]]) -> None:
        """Most requests are tokenized in milliseconds, and one that misses a step waits for all of it."""
        if len(preparing) > _MOST_AWAITED:
            return
        deadline = time.monotonic() + _WAIT_SHARE * self._step_seconds
        while preparing & self._link.offloaded and (left := deadline - time.monotonic()) >= _SHORTEST_POLL:
            self._receive(left)

    def _report_answers(self) -> None:
        """A count of tokens, or a refusal, needs no step. A new request's events go with the stats."""
        events, accepted = self._service.events, self._accepted()
        if answers := [event for event in events if event.id not in accepted]:
            self._link.send(Update(answers, None))
            events[:] = [event for event in events if event.id in accepted]

    def _accepted(self) -> set[int]:
        return {event.id for event in self._service.events if type(event) is Accepted}

    def _report(self, with_stats: bool) -> None:
        events, stats = self._service.events, self._service.stats() if with_stats else None
        if stats:
            # Another model may be waiting to hear that a lower budget is reached.
            shrinking = stats.memory_budget > self._granted
            self._stats_due = 0.0 if shrinking else time.monotonic() + _STATS_SECONDS
        if events or stats:
            self._link.send(Update(events, stats))
            events.clear()
