"""The loop of a worker process, whatever kind of model it holds."""

import math
import time
from collections.abc import Callable
from typing import Protocol

from ...protocol.commands import Command, SetBudget
from ...protocol.events import Accepted, ModelInfo, RequestEvent, Stats, Update
from ...protocol.heap import release_soon
from .link import Link

_STATS_SECONDS = 0.5


class Service(Protocol):
    info: ModelInfo
    events: list[RequestEvent]  # sent and emptied after every step

    def handle(self, command: Command) -> None: ...

    def step(self) -> bool:
        """Do a bounded amount of work. False if there was none to do."""
        ...

    def stats(self) -> Stats: ...

    def close(self) -> None: ...


def serve(service: Service, link: Link, stopping: Callable[[], bool]) -> None:
    busy, stats_due, granted = False, 0.0, math.inf
    while not stopping():
        for command in link.receive(0 if busy else _STATS_SECONDS):
            service.handle(command)
            if isinstance(command, SetBudget):
                stats_due, granted = 0.0, command.memory_budget
        was_busy, busy = busy, service.step()
        if was_busy and not busy:
            release_soon()
        stats = None
        # The pool hears at once of what may change the need for memory: a new request, or a stall.
        accepted = any(type(event) is Accepted for event in service.events)
        if accepted or not (busy and was_busy) or time.monotonic() >= stats_due:
            stats, stats_due = service.stats(), time.monotonic() + _STATS_SECONDS
            if stats.memory_budget > granted:  # another model waits to hear that the lower budget is reached
                stats_due = 0.0
        if service.events or stats:
            link.send(Update(service.events, stats))
            service.events.clear()
