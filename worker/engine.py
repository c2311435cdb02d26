"""The engine: a scheduler that decides, an executor that computes, and the clock between them."""

import time

from ..protocol.commands import Load
from ..protocol.events import RequestEvent
from .executor import Executor
from .scheduler.scheduler import Scheduler

_SPILL_SECONDS, _SPILL_POLL_SECONDS = 15, 0.005  # another model waits for the memory meanwhile


class Engine:
    def __init__(self, executor: Executor, settings: Load) -> None:
        self.executor = executor
        self.scheduler = Scheduler(executor.spec, settings, executor.on_disk)

    def step(self) -> list[RequestEvent]:
        now = time.perf_counter()
        plan = self.scheduler.schedule(now, self.executor.pressure(now))
        result = self.executor.execute(plan)
        return self.scheduler.update(result, time.perf_counter())

    def set_budget(self, budget: int) -> list[RequestEvent]:
        """Ends any open pass first, so that the next step keeps to the new budget."""
        events: list[RequestEvent] = []
        self.scheduler.reconsider()
        while self.scheduler.pass_open:
            events += self.step()
        if self.executor.on_disk is not None and budget < self.scheduler.ledger.budget:
            events += self._spill(budget)
        self.scheduler.set_budget(budget)
        self.executor.set_limits(budget)
        return events

    def _spill(self, budget: int) -> list[RequestEvent]:
        """Let the disk take what a lower budget would evict, or a paused reply would be computed again."""
        events: list[RequestEvent] = []
        deadline = time.monotonic() + _SPILL_SECONDS
        while time.monotonic() < deadline and (plan := self.scheduler.spill(budget)) is not None:
            events += self.scheduler.update(self.executor.execute(plan), time.perf_counter())
            time.sleep(_SPILL_POLL_SECONDS)
        return events

    def close(self) -> None:
        self.executor.execute(self.scheduler.shut_down())
        self.executor.close()
