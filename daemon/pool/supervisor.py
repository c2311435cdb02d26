"""Decides which of a server's workers run, and with how much memory. All is decided in `_plan`, afresh."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from ..catalog.catalog import ServedModel, WorkerKey
from ..catalog.live import LiveConfig
from ..config.units import format_size
from .memory.lender import Lender
from .memory.planner import Claim, MemoryPlan
from .processes.process import STOP_SECONDS
from .records import State
from .requests.job import Job
from .waits import worker_waits_for
from .worker import Worker

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25  # between plans while any request is in the pool
_RECENT_SECONDS = 5


class Supervisor(Lender[Worker]):
    def __init__(self, live: LiveConfig, on_outdated: Callable[[str], None]) -> None:
        super().__init__(live, on_outdated)
        self.workers: dict[WorkerKey, Worker] = {}  # in the catalog's order, in which pins are honoured
        self._past_restarts = 0  # of workers that have left the catalog
        self._pins: dict[str, bool] = {}  # by name, over the config's
        self._loop = asyncio.get_running_loop()
        self._plan_due = self._closed = False
        self._alarm: asyncio.TimerHandle | None = None
        live.listeners.append(self._follow_config)
        self._follow_config()

    @property
    def restarts(self) -> int:
        return self._past_restarts + sum(worker.restarts for worker in self.workers.values())

    def ensure_worker(self, model: ServedModel) -> Worker:
        if model.key not in self.workers:
            self.workers[model.key] = Worker(model, self._live, self.launcher, self.replan)
        return self.workers[model.key]

    def submit(self, job: Job) -> None:
        self.ensure_worker(job.model).submit(job)
        self.replan()

    def pin(self, worker: Worker, pinned: bool) -> None:
        self._pins |= {model.name: pinned for model in worker.models}
        self._follow_config()

    def replan(self) -> None:
        """Plan once the current event is dealt with, so that no plan sees a half-made change."""
        if not self._plan_due:
            self._plan_due = True
            self._loop.call_soon(self._plan)

    async def close(self) -> None:
        self._closed = True
        for worker in self.workers.values():
            worker.stop("mlxd is stopping", STOP_SECONDS)
        await asyncio.gather(self.launcher.close(), *(worker.stopped() for worker in self.workers.values()))

    def _follow_config(self) -> None:
        models = self._live.catalog.models
        self.workers = {model.key: self.ensure_worker(model) for model in models.values()} | self.workers
        for worker in self.workers.values():
            worker.models.clear()
        for model in models.values():
            self.workers[model.key].models.append(model)
        for worker in self.workers.values():
            worker.pinned = any(self._pins.get(model.name, model.settings.pinned) for model in worker.models)
            worker.retry_now()
        self._reserve(self.workers.values())
        for job in [job for worker in self.workers.values() for job in worker.jobs.waiting if not job.begun]:
            # A request that has not begun moves to the model that its name now stands for.
            model = models.get(job.model.name)
            if model and model.key != job.model.key and model.load.kind == job.model.load.kind:
                job.move_to(model)
                self.submit(job)
        self.replan()

    def _plan(self) -> None:
        self._plan_due = False
        if self._closed:
            return
        now, workers = time.monotonic(), self.workers.values()
        self._reserve(workers)
        self._dismiss(now)
        waiting = []
        for worker in filter(Worker.needs_memory, workers):
            # One with interrupted replies waits even if it cannot fit, as no reply is ever cut.
            if worker.resident or worker.jobs.interrupted or self._fits(worker):
                waiting.append(worker)
            else:
                worker.refuse(self._why_too_large(worker))
        line = self._line.update(waiting, now, self._live.config.pause_after)
        plan = self._plan_memory(workers, line)
        for worker, other in plan.evict.items():
            worker.stop(f"{other.label} needs the memory" if other else "over the memory budget")
        for worker in self._grant(plan, workers, line):
            self._line.leave(worker, now)
        for worker in workers:
            worker.held = worker in plan.hold
            worker.dispatch()
            before, worker.waits_for = worker.waits_for, worker_waits_for(worker, plan)
            if worker.waits_for not in (None, before):
                log.info("%s: requests wait for %s", worker.label, worker.waits_for)
        self._keep_spare(plan)
        self._set_alarm(now)

    def _dismiss(self, now: float) -> None:
        for key, worker in list(self.workers.items()):
            if worker.unloading and not worker.busy:
                worker.stop("asked to")
            elif worker.expiry <= now:
                worker.stop("idle")
            elif not (worker.models or worker.jobs):
                worker.stop("its config or its files changed")
                worker.clear_failure()
                if not worker.resident:
                    self._past_restarts += self.workers.pop(key).restarts

    def _claim(self, worker: Worker, in_line: bool) -> Claim[Worker]:
        now = time.monotonic()
        return replace(
            super()._claim(worker, in_line),
            running=worker.busy and not in_line,
            evictable=worker not in self._reserved and (in_line or not worker.busy or worker.can_resume),
            recently_used=bool(worker.jobs) or now - worker.last_used < _RECENT_SECONDS,
            held=worker.held,
            overdue=bool(worker.jobs) and self._line.waited(worker, now) >= self._live.config.pause_after,
        )

    def _keep_spare(self, plan: MemoryPlan[Worker]) -> None:
        """A load needs the processor, so the next spare waits for its end, unless another load is due."""
        workers = self.workers.values()
        if plan.blocked or not any(worker.state is State.STARTING for worker in workers):
            unloaded = [worker for worker in workers if worker.models and worker.state is not State.READY]
            self.launcher.keep_spare(any(not worker.checkpoint_broken for worker in unloaded))

    def _why_too_large(self, worker: Worker) -> str:
        need = worker.load.memory_budget or worker.sizes.usual
        figures = (
            f"it needs {format_size(need)} of memory ({format_size(worker.sizes.weights)} for its weights), "
            f"and memory_budget is {format_size(self.budget)}"
        )
        if self.floor(worker) > self.budget:
            return figures
        pinned = [f"{other.label} {format_size(floor)}" for other, floor in self._reserved.items()]
        return f"{figures}, of which pinned models hold: {', '.join(pinned)}"

    def _set_alarm(self, now: float) -> None:
        """Wake for the next tick, idle timeout, or try at a pinned model that failed."""
        if self._alarm:
            self._alarm.cancel()
        workers = self.workers.values()
        times = [worker.retry_at for worker in workers if worker.pinned and worker.retry_at > now]
        times += [now + _TICK_SECONDS if worker.jobs else worker.expiry for worker in workers]
        if (soonest := min(times, default=math.inf)) < math.inf:
            self._alarm = self._loop.call_later(max(soonest - now, 0.01), self.replan)
