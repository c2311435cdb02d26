"""One model's worker through its life: stopped, starting, ready, stopping, failed.

The supervisor tells a worker when to start and stop, and how much memory it has. In between, one task keeps a
process running. The worker keeps its memory across a crash, so other models never notice one.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from msgspec.structs import replace

from ...protocol.errors import Fault, RequestError
from ...protocol.events import ModelInfo, Ready, Update
from ..catalog.catalog import ServedModel
from ..catalog.live import LiveConfig
from .backoff import STABLE_SECONDS, Backoff
from .base_worker import BaseWorker
from .memory.sizes import Sizes
from .processes.launcher import Launcher
from .processes.process import Exit
from .records import SUCCESSES, State
from .requests.job import Job
from .requests.queue import JobQueue
from .split import SplitLaunch

T = TypeVar("T")

log = logging.getLogger(__name__)

# Enough to end a long prefill chunk and write gigabytes of cache. The watchdog ends a hung process sooner.
_UNLOAD_SECONDS = 60
_RESUME_SECONDS = 10  # how long a begun reply outlasts failed loads, as from a disk's loose cable


class Worker(BaseWorker):
    def __init__(
        self, model: ServedModel, live: LiveConfig, launcher: Launcher, changed: Callable[[], None]
    ) -> None:
        """`changed` asks the supervisor for a new plan."""
        load = replace(model.load, checks_folder=str(live.home.checks))
        super().__init__(model.name, load, Sizes.guessed(model), live, launcher)
        self.model = model
        self.state = State.STOPPED
        self.jobs = JobQueue(self._send, self._job_left)
        self.info: ModelInfo | None = None
        self.error: str | None = None  # why its last process ended badly, until another is ready
        self.checkpoint_broken = False  # the error is the checkpoint's own
        self.restarts = 0
        self.retry_at = 0.0  # while failed, requests are refused until then
        self.unloading = False
        self.held = False  # it takes no new requests, as another model waits for its memory
        self.waits_for: str | None = None  # see `waits.py`
        self.backoff = Backoff()
        self.split = SplitLaunch(self, live) if load.split else None
        self._changed = changed
        self._used_at: dict[str, float] = {}  # by name, since it was loaded
        self._keep_alive: float | None = None  # the latest request's, which overrules every `idle_timeout`
        self._context: int | None = None  # as last reported
        self._interruptible: asyncio.Task[Any] | None = None  # of `unless_stopped`

    @property
    def label(self) -> str:
        """The first of the names that share it."""
        return self.models[0].name if self.models else f"the earlier {self.name}"

    @property
    def running(self) -> bool:
        return self.state in (State.STARTING, State.READY)

    @property
    def busy(self) -> bool:
        """Whether stopping it would pause requests, or waste a load that requests are waiting for."""
        return bool(self.jobs.active or self.jobs.interrupted or (self.state is State.STARTING and self.jobs))

    @property
    def serving(self) -> bool:
        return self.state is State.READY and bool(self.jobs.active)

    @property
    def ready(self) -> bool:
        return self.state is State.READY

    @property
    def position(self) -> tuple[str, int] | None:
        job = self.jobs.oldest()
        return (job.id, job.usage().completion_tokens) if job and job.begun else None

    @property
    def can_resume(self) -> bool:
        """Once its checkpoint or its adapter has been replaced, a reply that is paused could never finish."""
        jobs = (*self.jobs.active.values(), *self.jobs.waiting)
        return bool(self.models) or all(self._live.catalog.has_files(job.model) for job in jobs)

    @property
    def holds(self) -> int:
        if self.stats and self.state is State.STOPPING:
            return max(self.stats.memory_used, self.sizes.least)
        return super().holds

    @property
    def expiry(self) -> float:
        """When it will have been idle for too long, for each of the names that have used it."""
        if self.state is not State.READY or self.jobs or self.pinned or not self.models:
            return math.inf
        if self._keep_alive is not None:
            return self.last_used + self._keep_alive if self._keep_alive >= 0 else math.inf
        used = [model for model in self.models if model.name in self._used_at]
        ends = [self._used_at[model.name] + model.settings.idle_timeout for model in used]
        return max(ends, default=self.last_used + self.models[0].settings.idle_timeout)

    @property
    def refusal(self) -> str:
        return f"{self.name} cannot be loaded: {self.error}"

    def context(self, ceiling: int) -> int | None:
        """As a process measured it under this ceiling, or else the checkpoint's own."""
        measured = self._context if self.info or ceiling == self.ceiling else None
        return measured or self.model.checkpoint.context

    def misfit(self, model: ServedModel) -> str | None:
        """Why its process cannot use that name's adapter."""
        return self.info.refused_adapters.get(model.adapter.folder) if self.info and model.adapter else None

    def needs_memory(self) -> bool:
        if self.resident:
            return self.stalled
        return bool(self.jobs or self.pinned) and time.monotonic() >= self.retry_at

    def submit(self, job: Job) -> None:
        if not job.begun and self.state is State.FAILED and time.monotonic() < self.retry_at:
            job.fail(RequestError(self.refusal, Fault.UNAVAILABLE))
            return
        self._keep_alive = job.keep_alive
        self.jobs.add(job)
        self.dispatch()

    def dispatch(self) -> None:
        if self.state is State.READY:
            self.jobs.dispatch(admit_new=not (self.held or self.unloading))

    def start(self, budget: int, ceiling: int) -> None:
        if ceiling != self.ceiling:
            self._context = None
        self.state, self._used_at = State.STARTING, {}
        super().start(budget, ceiling)

    def stop(self, why: str, seconds: float = _UNLOAD_SECONDS) -> None:
        """Requests that are running are paused, and resume when it starts again."""
        if self.running:
            paused = f", and pausing {len(self.jobs.active)} of its requests" if self.jobs.active else ""
            log.info("%s: unloading%s (%s)", self.name, paused, why)
            self.state = State.STOPPING
            self.jobs.pause()
            if self._interruptible:
                self._interruptible.cancel()
        if self.state is State.STOPPING and self.process:
            self.process.stop(seconds)

    def unload(self) -> None:
        """Take no new requests, so that it can be stopped when the running ones end."""
        self.unloading = self.resident
        self._changed()

    def refuse(self, cause: str) -> None:
        """Fail those who wait, and all who come for a while, with the cause."""
        now = time.monotonic()
        self.state, self.error = State.FAILED, cause
        self.retry_at = now + self.backoff.after_failure(now)
        log.error("%s", self.refusal)
        if self.split:
            self.split.after_refusal()
        # A split's replies have already waited for `node_timeout`.
        keep_begun = not self.split and self.backoff.failing_for(now) < _RESUME_SECONDS
        self.jobs.refuse(self.refusal, keep_begun)

    def retry_now(self) -> None:
        """Something has changed that may let it load. The failure shows until it does."""
        self.retry_at = 0.0

    def clear_failure(self) -> None:
        if self.state is State.FAILED:
            self.state, self.error, self.checkpoint_broken, self.retry_at = State.STOPPED, None, False, 0.0
            self._changed()

    async def _run(self) -> None:
        self.backoff.forget_crashes()
        failure: Exit | None = None
        while self.running and not failure:
            began, self.checkpoint_broken = time.monotonic(), False
            exit = await (self.split.run() if self.split else self.run_process())
            if self.running:
                if time.monotonic() - began > STABLE_SECONDS:
                    self.backoff.forget_crashes()
                failure = exit if exit.fatal else await self._recover(exit)
        if failure:
            self.checkpoint_broken = failure.checkpoint_broken
            await self._live.rescan()  # if its files have moved, its requests follow them to a new worker
        self.jobs.pause()  # any that were sent to a process that had already gone
        self.budget, self.unloading = 0, False
        if failure and self.running:
            self.refuse(self._live.catalog.missing.get(self.name, failure.cause))
        else:
            self.state, self.error, self.checkpoint_broken = State.STOPPED, None, False
        self._changed()

    async def _recover(self, exit: Exit) -> Exit | None:
        """Wait until it is time for another process. Or, to give up, return why."""
        cause, delay = exit.cause, self.backoff.after_crash(idle=not self.jobs.active)
        if delay is None:
            count = self.backoff.idle_crashes
            return Exit(f"its worker crashed {count} times in a row. The last time, {cause}", fatal=True)
        log.warning("%s: the worker is lost (%s); starting another in %.1f s", self.name, cause, delay)
        self.state, self.error = State.STARTING, cause
        self.restarts += 1
        self.jobs.after_crash(cause, exit.from_outside)
        self._changed()
        await self.unless_stopped(asyncio.sleep(delay))
        return None

    async def run_process(self) -> Exit:
        exit = await super().run_process()
        if self.state is State.STOPPING and exit.killed:
            log.warning("%s: part of its cache may not have been written (%s)", self.name, exit.cause)
        self.info = None
        return exit

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T | None:
        """The work's result, or None if it was cancelled because the worker was told to stop."""
        task = self._interruptible = asyncio.create_task(work)
        if not self.running:
            task.cancel()
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    def _expects_progress(self) -> bool:
        return self.serving

    def _on_update(self, update: Update) -> None:
        active = self.jobs.active
        for event in update.events:
            if job := active.get(event.id):
                job.deliver(event)
        if self.process and self.model.load.kind == "generate":
            self.process.link.pace(len(active))
        if stats := update.stats:
            before, self.stats, self._context = self.holds, stats, stats.context
            wants_more = active and stats.memory_wanted > self.budget
            if self.jobs.review_trial() or self.holds < before or wants_more:
                self._changed()

    def _on_ready(self, ready: Ready) -> None:
        info = replace(ready.model, warnings=ready.model.warnings + self.model.warnings)
        for warning in self.model.warnings:
            log.warning("%s: %s", self.name, warning)
        log.info("%s: ready%s", self.name, f", with a context of {info.context} tokens" * bool(info.context))
        self.state, self.info, self._context, self.error = State.READY, info, info.context, None
        self.sizes, self.last_used = Sizes.measured(info), time.monotonic()
        self._used_at = dict.fromkeys(self._used_at, self.last_used)  # loading does not count as idling
        self.backoff.forget_failures()
        self.jobs.files = ready.files
        self.jobs.dispatch(admit_new=True)  # even if held, or two models would evict each other unused
        self._changed()

    def _job_left(self, job: Job) -> None:
        self.last_used = self._used_at[job.model.name] = time.monotonic()
        if job.outcome in SUCCESSES and job.operation != "load":
            self.backoff.forget_crashes()
        if not self.jobs.active:
            self._changed()
