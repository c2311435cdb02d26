"""The engine: a scheduler that decides, an executor that computes, and the clock between them."""

import time

from ...protocol.commands import Load
from ...protocol.events import RequestEvent
from ..plan.ops import TimeAttention
from .executor import Executor
from .scheduler.scheduler import Scheduler


class Engine:
    def __init__(self, executor: Executor, settings: Load) -> None:
        self.executor = executor
        self.scheduler = Scheduler(executor.spec, settings, executor.on_disk)
        self._limit = 0  # the budget that the device was last given
        self._follow_budget()

    def step(self, time_attention: bool = False) -> list[RequestEvent]:
        now = time.perf_counter()
        plan = self.scheduler.schedule(now, self.executor.pressure(now))
        self._follow_budget()
        if time_attention and not self.scheduler.busy:
            plan.append(TimeAttention(self._limit - self.scheduler.cache.ledger.used))
        result = self.executor.execute(plan)
        return self.scheduler.update(result, time.perf_counter())

    def _follow_budget(self) -> None:
        """The device's limits fall with the plan that reaches a lower budget, and no sooner."""
        if (budget := self.scheduler.cache.ledger.budget) != self._limit:
            self.executor.set_limits(budget)
            self._limit = budget

    def close(self) -> None:
        self.executor.execute(self.scheduler.shut_down())
        self.executor.close()
