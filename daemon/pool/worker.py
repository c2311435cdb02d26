"""One model's worker through its life: stopped, starting, ready, stopping, failed.

The supervisor tells a worker when to start and stop, and how much memory it has. In between, one task keeps a
process running. The worker keeps its memory across a crash, so other models never notice one.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from msgspec.structs import replace

from ...protocol.events import ModelInfo, Ready, Update
from ..catalog.catalog import ServedModel
from ..catalog.live import LiveConfig
from .backoff import STABLE_SECONDS, Backoff
from .memory.lending import Borrower
from .memory.sizes import Sizes
from .processes.launcher import Launcher
from .processes.process import Process
from .processes.run import Exit
from .records import SUCCESSES, State
from .requests.job import Job
from .requests.queue import JobQueue
from .strategy import LaunchStrategy

T = TypeVar("T")

log = logging.getLogger(__name__)

# Enough to end a long prefill chunk and write gigabytes of cache. The watchdog ends a hung process sooner.
_UNLOAD_SECONDS = 60


class Worker(Borrower):
    def __init__(
        self,
        model: ServedModel,
        live: LiveConfig,
        launcher: Launcher,
        strategy: LaunchStrategy,
        changed: Callable[[], None],
        restarted: Callable[[], None],
    ) -> None:
        """`changed` asks the supervisor for a new plan, and `restarted` counts a restart."""
        load = replace(model.load, checks_folder=str(live.home.checks))
        super().__init__(model.name, load, strategy.first_sizes(model), live, launcher)
        self.model, self.strategy = model, strategy
        self.state = State.STOPPED
        self.jobs = JobQueue(self._send, self._job_left)
        self.info: ModelInfo | None = None
        self.error: str | None = None  # why its last process ended badly, until another is ready
        self.checkpoint_broken = False  # the error is the checkpoint's own
        self.restarts = 0
        self.retry_at = 0.0  # while failed, requests are refused until then
        self.last_name = model.name  # the latest request's name and `keep_alive` say how long it may idle
        self.keep_alive: float | None = None
        self.unloading = False
        self._changed, self._restarted = changed, restarted
        self._task: asyncio.Task[None] | None = None
        self._context: int | None = None  # as last reported
        self._stop = asyncio.Event()
        self.backoff = Backoff()

    @property
    def resident(self) -> bool:
        return self.state in (State.STARTING, State.READY, State.STOPPING)

    @property
    def busy(self) -> bool:
        """Whether stopping it would pause requests, or waste a load that requests are waiting for."""
        return bool(self.jobs.active or self.jobs.interrupted or (self.state is State.STARTING and self.jobs))

    @property
    def serving(self) -> bool:
        return self.state is State.READY and bool(self.jobs.active)

    @property
    def holds(self) -> int:
        if self.stats and self.state is State.STOPPING:
            return max(self.stats.memory_used, self.sizes.least)
        return super().holds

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

    def submit(self, job: Job) -> None:
        self.last_name, self.keep_alive = job.model.name, job.keep_alive
        self.jobs.add(job)

    def dispatch(self, admit_new: bool) -> None:
        if self.state is State.READY:
            self.jobs.dispatch(admit_new=admit_new and not self.unloading)

    def start(self, budget: int, ceiling: int) -> None:
        if ceiling != self.ceiling:
            self._context = None
        self.state, self.budget, self.ceiling = State.STARTING, budget, ceiling
        self._stop.clear()
        self.strategy.stop_watching()
        self._task = asyncio.create_task(self._supervise())

    def stop(self, why: str, seconds: float = _UNLOAD_SECONDS) -> None:
        """Requests that are running are paused, and resume when it starts again."""
        self.strategy.stop_watching()
        if self.state in (State.STARTING, State.READY):
            paused = f", and pausing {len(self.jobs.active)} of its requests" if self.jobs.active else ""
            log.info("%s: unloading%s (%s)", self.name, paused, why)
            self.state = State.STOPPING
            self.jobs.pause()
            self._stop.set()
        if self.state is State.STOPPING and self.process:
            self.process.stop(seconds)

    def unload(self) -> None:
        """Take no new requests, so that it can be stopped when the running ones end."""
        self.unloading = self.resident
        self._changed()

    async def stopped(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    def refuse(self, cause: str) -> None:
        """Fail those who wait, and all who come for a while, with the cause."""
        now = time.monotonic()
        self.state, self.error = State.FAILED, cause
        self.retry_at = now + self.backoff.after_failure(now)
        log.error("%s", self.refusal)
        keep_begun = self.backoff.failing_for(now) < self.strategy.resume_seconds
        self.jobs.refuse(self.refusal, keep_begun)
        self.strategy.after_refusal(self, self._changed)

    def retry_now(self) -> None:
        """Something has changed that may let it load. The failure shows until it does."""
        self.retry_at = 0.0

    def clear_failure(self) -> None:
        self.strategy.stop_watching()
        if self.state is State.FAILED:
            self.state, self.error, self.checkpoint_broken, self.retry_at = State.STOPPED, None, False, 0.0

    async def _supervise(self) -> None:
        self.backoff.forget_crashes()
        failure: Exit | None = None
        while not self._stop.is_set() and not failure:
            began, self.checkpoint_broken = time.monotonic(), False
            exit = await self.strategy.run(self)
            if not self._stop.is_set():
                if time.monotonic() - began > STABLE_SECONDS:
                    self.backoff.forget_crashes()
                failure = exit if exit.fatal else await self._recover(exit)
        if failure:
            self.checkpoint_broken = failure.checkpoint_broken
            await self._live.rescan()  # if its files have moved, its requests follow them to a new worker
        self.jobs.pause()  # any that were sent to a process that had already gone
        self.budget, self.unloading = 0, False
        if failure and not self._stop.is_set():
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
        self._restarted()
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
        task, stopping = asyncio.create_task(work), asyncio.create_task(self._stop.wait())
        await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        task.cancel()
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    def _on_launch(self, process: Process) -> None:
        if self._stop.is_set():
            process.stop()

    def _expects_progress(self) -> bool:
        return bool(self.jobs.active)

    def _on_update(self, update: Update) -> None:
        active = self.jobs.active
        for event in update.events:
            if job := active.get(event.id):
                job.deliver(event)
        if self.process and self.model.load.kind == "generate":
            self.process.link.pace(len(active))
        if stats := update.stats:
            held, self.stats, self._context = self.holds, stats, stats.context
            wants_more = active and stats.memory_wanted > self.budget
            if self.jobs.review_trial() or self.holds < held or wants_more:
                self._changed()

    def _on_ready(self, ready: Ready) -> None:
        if self.state is not State.STARTING:
            return
        info = replace(ready.model, warnings=ready.model.warnings + self.model.warnings)
        for warning in self.model.warnings:
            log.warning("%s: %s", self.name, warning)
        log.info("%s: ready%s", self.name, f", with a context of {info.context} tokens" * bool(info.context))
        self.state, self.info, self._context, self.error = State.READY, info, info.context, None
        self.sizes, self.last_used = Sizes.measured(info), time.monotonic()
        self.backoff.forget_failures()
        self.jobs.files = ready.files
        self.jobs.dispatch(admit_new=True)  # even if held, or two models would evict each other unused
        self._changed()

    def _job_left(self, job: Job) -> None:
        self.last_used = time.monotonic()
        if job.outcome in SUCCESSES and job.operation != "load":
            self.backoff.forget_crashes()
        if not self.jobs.active:
            self._changed()

    def _send(self, message: bytes) -> None:
        if self.process:
            self.process.link.send(message)
