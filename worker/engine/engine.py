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
        executor.set_limits(self.scheduler.cache.ledger.budget)

    def step(self, time_attention: bool = False) -> list[RequestEvent]:
        now, ledger = time.perf_counter(), self.scheduler.cache.ledger
        plan = self.scheduler.schedule(now, self.executor.pressure(now))
        self.executor.set_limits(ledger.budget)  # which falls only with the plan that reaches a lower one
        if time_attention and not self.scheduler.busy:
            plan.append(TimeAttention(ledger.budget - ledger.used))
        result = self.executor.execute(plan)
        return self.scheduler.update(result, time.perf_counter())

    def close(self) -> None:
        self.executor.execute(self.scheduler.shut_down())
        self.executor.close()
