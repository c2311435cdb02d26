"""Decides which workers run, and with how much memory. Every decision is made in `_plan`, afresh.

What always holds:
- Memory is lent to one worker only after the others have given it back.
- A worker's ceiling, and so its context, depends only on the budget and the pinned models.
- A request is paused for memory, and never ended.
"""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...protocol.errors import Fault, RequestError
from ..catalog.budget import machine_budget
from ..catalog.catalog import ServedModel, WorkerKey
from ..catalog.live import LiveConfig
from ..config.units import format_size
from .line import Line
from .memory.lending import grant
from .memory.planner import Claim, MemoryPlan, plan_memory
from .processes.launcher import Launcher
from .processes.process import STOP_SECONDS
from .records import State
from .requests.job import Job
from .split import SplitLaunch
from .strategy import LaunchStrategy
from .waits import WaitReasons
from .worker import Worker

_TICK_SECONDS = 0.25  # between plans while any request is in the pool
_RECENT_SECONDS = 5


class Supervisor:
    def __init__(self, live: LiveConfig, on_outdated: Callable[[str], None]) -> None:
        self.workers: dict[WorkerKey, Worker] = {}
        self.restarts = 0
        self._live = live
        self.launcher = Launcher(live.home.sockets, on_outdated)
        self._machine_budget = machine_budget()
        self._models: dict[Worker, list[ServedModel]] = {}  # the names in the catalog that each one serves
        self._pins: dict[str, bool] = {}  # by name, over the config's
        self._pinned: list[Worker] = []
        self._reserved: dict[Worker, int] = {}  # the floors of the pinned workers that fit
        self._line = Line()
        self._held: set[Worker] = set()
        self._waits = WaitReasons(self.name)
        self._loop = asyncio.get_running_loop()
        self._plan_due = self._closed = False
        self._alarm: asyncio.TimerHandle | None = None
        live.listeners.append(self._follow_config)
        self._follow_config()

    @property
    def budget(self) -> int:
        return self._live.config.memory_budget or self._machine_budget

    def ensure_worker(self, model: ServedModel) -> Worker:
        if model.key not in self.workers:
            strategy = SplitLaunch(self._live, self.is_pinned) if model.load.split else LaunchStrategy()
            worker = Worker(model, self._live, self.launcher, strategy, self.replan, self._restarted)
            self.workers[model.key] = worker
        return self.workers[model.key]

    def name(self, worker: Worker) -> str:
        """The first of the names that share the worker."""
        models = self._models.get(worker)
        return models[0].name if models else f"the earlier {worker.model.name}"

    def submit(self, job: Job) -> None:
        worker = self.ensure_worker(job.model)
        if not job.begun and worker.state is State.FAILED and time.monotonic() < worker.retry_at:
            job.fail(RequestError(worker.refusal, Fault.UNAVAILABLE))
            return
        worker.submit(job)
        worker.dispatch(admit_new=worker not in self._held)
        self.replan()

    def waiting_for(self, job: Job) -> str | None:
        worker = self.workers.get(job.model.key)
        return self._waits.of(job, worker) if worker and job in worker.jobs else None

    def is_pinned(self, worker: Worker) -> bool:
        return worker in self._pinned

    def pin(self, worker: Worker, pinned: bool) -> None:
        self._pins |= {model.name: pinned for model in self._models.get(worker, ())}
        self._follow_config()

    def ceiling(self, worker: Worker) -> int:
        unpinned = self.budget - sum(self._reserved.values()) + self._reserved.get(worker, 0)
        return min(unpinned, worker.fixed_share or unpinned)

    def floor(self, worker: Worker) -> int:
        return worker.floor(self.ceiling(worker))

    def expiry(self, worker: Worker) -> float:
        models = self._models.get(worker)
        if worker.state is not State.READY or worker.jobs or worker in self._pinned or not models:
            return math.inf
        model = next((model for model in models if model.name == worker.last_name), models[0])
        timeout = model.settings.idle_timeout if worker.keep_alive is None else worker.keep_alive
        return worker.last_used + timeout if timeout >= 0 else math.inf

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

    def _restarted(self) -> None:
        self.restarts += 1

    def _follow_config(self) -> None:
        catalog, self._models = self._live.catalog, {}
        for model in catalog.models.values():
            self._models.setdefault(self.ensure_worker(model), []).append(model)
        self._pinned = [
            worker
            for worker, models in self._models.items()
            if any(self._pins.get(model.name, model.settings.pinned) for model in models)
        ]
        self._reserve()
        for worker in list(self.workers.values()):
            worker.retry_now()
            for job in [job for job in worker.jobs.waiting if not job.begun]:
                # A request that has not begun moves to the model that its name now stands for.
                model = catalog.models.get(job.model.name)
                if model and model.key != job.model.key and model.load.kind == job.model.load.kind:
                    job.move_to(model)
                    self.submit(job)
        self.replan()

    def _reserve(self) -> None:
        self._reserved = {}
        for worker in self._pinned:
            if (floor := self.floor(worker)) <= self.ceiling(worker):
                self._reserved[worker] = floor

    def _plan(self) -> None:
        self._plan_due = False
        if self._closed:
            return
        now = time.monotonic()
        self._reserve()
        self._dismiss(now)
        workers = self.workers.values()
        waiting = [worker for worker in workers if self._needs_memory(worker, now)]
        for worker in [worker for worker in waiting if self._is_too_large(worker)]:
            waiting.remove(worker)
            worker.refuse(self._why_too_large(worker))
        self._line.update(waiting, now, self._live.config.pause_after)
        others = [worker for worker in workers if worker.state in (State.STARTING, State.READY)]
        plan = plan_memory(
            self.budget,
            [self._claim(worker, now, in_line=False) for worker in others if worker not in waiting],
            [self._claim(worker, now, in_line=True) for worker in self._line.in_order()],
        )
        for worker, other in plan.evict.items():
            worker.stop(f"{self.name(other)} needs the memory" if other else "over the memory budget")
        ceilings = {worker: self.ceiling(worker) for worker in workers}
        grant(plan, self.budget, ceilings, self._line.in_order(), partial(self._line.leave, now=now))
        self._held = plan.hold
        for worker in workers:
            worker.dispatch(admit_new=worker not in self._held)
        self._waits.update(workers, plan)
        self._keep_spare(plan)
        self._set_alarm(now)

    def _dismiss(self, now: float) -> None:
        for key, worker in list(self.workers.items()):
            if worker.unloading and not worker.busy:
                worker.stop("asked to")
            elif worker.jobs:
                continue
            elif worker not in self._models:
                worker.stop("its config or its files changed")
                if not worker.resident:
                    del self.workers[key]
            elif self.expiry(worker) <= now:
                worker.stop("idle")

    def _needs_memory(self, worker: Worker, now: float) -> bool:
        if worker.resident:
            return worker.stalled
        return bool(worker.jobs or worker in self._pinned) and now >= worker.retry_at

    def _is_too_large(self, worker: Worker) -> bool:
        """Whether it cannot start at all. One with interrupted replies waits instead, as none is ever cut."""
        return not (worker.resident or worker.jobs.interrupted) and self.floor(worker) > self.ceiling(worker)

    def _claim(self, worker: Worker, now: float, in_line: bool) -> Claim[Worker]:
        # Without its files, a model that is unloaded could never finish its replies.
        replaceable = in_line or not worker.busy or self._live.catalog.has_files(worker.model.checkpoint)
        return replace(
            worker.claim(self.ceiling(worker), in_line, self._models.get(worker, ())),
            running=worker.busy and not in_line,
            evictable=worker not in self._reserved and replaceable,
            recently_used=bool(worker.jobs) or now - worker.last_used < _RECENT_SECONDS,
            held=worker in self._held,
            protected=self._line.has_slice(worker),
            overdue=bool(worker.jobs) and self._line.waited(worker, now) >= self._live.config.pause_after,
        )

    def _keep_spare(self, plan: MemoryPlan[Worker]) -> None:
        """A load needs the processor, so the next spare waits for its end, unless another load is due."""
        if plan.blocked or not any(worker.state is State.STARTING for worker in self.workers.values()):
            unloaded = [worker for worker in self._models if worker.state is not State.READY]
            self.launcher.keep_spare(any(not worker.checkpoint_broken for worker in unloaded))

    def _why_too_large(self, worker: Worker) -> str:
        need = worker.fixed_share or worker.sizes.usual
        figures = (
            f"it needs {format_size(need)} of memory ({format_size(worker.sizes.weights)} for its weights), "
            f"and memory_budget is {format_size(self.budget)}"
        )
        if self.floor(worker) > self.budget:
            return figures
        pinned = [f"{self.name(other)} {format_size(floor)}" for other, floor in self._reserved.items()]
        return f"{figures}, of which pinned models hold: {', '.join(pinned)}"

    def _set_alarm(self, now: float) -> None:
        """Wake for the next tick, idle timeout, or try at a pinned model that failed."""
        if self._alarm:
            self._alarm.cancel()
        workers = self.workers.values()
        times = [worker.retry_at for worker in self._pinned if worker.retry_at > now]
        times += [now + _TICK_SECONDS if worker.jobs else self.expiry(worker) for worker in workers]
        if (soonest := min(times, default=math.inf)) < math.inf:
            self._alarm = self._loop.call_later(max(soonest - now, 0.01), self.replan)
