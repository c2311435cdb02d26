"""One model's worker through its life: stopped, starting, ready, stopping, failed.

The pool decides when it starts and stops, and how much memory it has. In between, one task keeps a
process running. A worker keeps its memory across a crash, so other models never notice one.
"""

import asyncio
import logging
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import zmq
from msgspec.structs import replace

from ...protocol.codec import VERSION, encode
from ...protocol.commands import SetBudget
from ...protocol.errors import Fault
from ...protocol.events import Hello, LoadFailed, ModelInfo, Ready, Report, Stats, Update
from ..config.catalog import Offer
from .job import Job
from .memory import appetite
from .process import Process
from .records import SUCCESSES, State
from .roster import Roster
from .watchdog import Pulse, Watchdog

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_STABLE_SECONDS = 60  # a process that lasted this long starts the back-off afresh
_MAX_RESTART_SECONDS = 10
_MAX_RETRY_SECONDS = 300
_MAX_IDLE_CRASHES = 5  # in a row, with no request to blame

# A write to a client costs many times what a token does. So when many streams run faster than a screen
# can show, their tokens gather for up to a frame and leave together.
_REST_SECONDS_PER_STREAM = 0.0005
_LONGEST_REST_SECONDS = 1 / 60


@dataclass(frozen=True)
class Surroundings:
    """What a worker needs of its pool."""

    sockets: Path
    hang_timeout: Callable[[], float]
    changed: Callable[[], None]  # asks for a new plan
    restarted: Callable[[], None]
    outdated: Callable[[str], None]


class Worker:
    def __init__(self, offer: Offer, surroundings: Surroundings) -> None:
        self.name, self.load = offer.name, offer.load
        self.state = State.STOPPED
        self.jobs = Roster(self._send, self._job_left)
        self.weight_bytes, self.token_bytes = offer.weight_bytes, offer.token_bytes
        self.appetite = appetite(offer)  # the greatest of its names'
        self.info: ModelInfo | None = None
        self.stats: Stats | None = None
        self.context = offer.checkpoint.context  # as its budget last allowed, once it has been loaded
        self.share = 0
        self.error: str | None = None  # why its last process ended badly, until another is ready
        self.restarts = 0
        self.retry_at = 0.0  # while failed, requests are refused until then
        self.last_used = time.monotonic()
        self.last_name = offer.name  # the latest request's name and `keep_alive` say how long it may idle
        self.keep_alive: float | None = None
        self.pinned = False
        self.held = False  # it takes no new requests, so that it will be idle
        self.unloading = False
        self.task: asyncio.Task[None] | None = None
        self._around = surroundings
        self._process: Process | None = None
        self._watchdog = Watchdog()
        self._greeted = False
        self._told_share = 0  # 0 until `Load` is sent
        self._load_failure: str | None = None
        self._stop = asyncio.Event()
        self._crashes = self._idle_crashes = self._failures = 0  # each in a row

    @property
    def resident(self) -> bool:
        return self.state in (State.STARTING, State.READY, State.STOPPING)

    @property
    def busy(self) -> bool:
        """It may not be stopped. One that is starting first serves the requests that it was started for."""
        return bool(self.jobs.active or self.jobs.interrupted or (self.state is State.STARTING and self.jobs))

    @property
    def shrinking(self) -> bool:
        """It may still hold, or yet take, memory that has been promised to another."""
        if self.state is not State.READY or not self.stats or self.stats.memory_budget <= self.share:
            return False
        return bool(self.jobs.active) or self.stats.memory_used > self.share

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        self.state = State.STARTING
        self._stop.clear()
        self.task = asyncio.create_task(self._supervise())

    def stop(self, why: str) -> None:
        if self.state in (State.STARTING, State.READY):
            log.info("%s: unloading (%s)", self.name, why)
            self.state = State.STOPPING
            self._stop.set()
            if self._process:
                self._process.stop()

    def set_share(self, share: int) -> None:
        self.share = share
        if self._told_share not in (0, share) and self.state is not State.STOPPING:
            self._send(encode(SetBudget(share, share)))
            self._told_share = share

    def send_load(self) -> None:
        """The others have given up its memory, so a process that waits for its model may load it."""
        if self._greeted and not self._told_share:
            self._send(encode(replace(self.load, memory_budget=self.share)))
            self._told_share = self.share

    def refuse(self, cause: str) -> None:
        """Fail all who wait, and all who come for a while, with the cause."""
        self.state, self.error = State.FAILED, cause
        self._failures += 1
        self.retry_at = time.monotonic() + min(2.0 ** min(self._failures, 16), _MAX_RETRY_SECONDS)
        log.error("%s", self.refusal)
        self.jobs.fail_all(self.refusal, Fault.UNAVAILABLE)

    def forgive(self) -> None:
        """Something has changed that may let it load."""
        if self.state is State.FAILED:
            self.state, self.error, self.retry_at = State.STOPPED, None, 0.0

    @property
    def refusal(self) -> str:
        return f"{self.name} cannot be loaded: {self.error}"

    async def _supervise(self) -> None:
        self._crashes = self._idle_crashes = 0
        failure = None
        while not self._stop.is_set() and not failure:
            began = time.monotonic()
            cause = await self._run_process()
            if not self._stop.is_set():
                if time.monotonic() - began > _STABLE_SECONDS:
                    self._crashes = self._idle_crashes = 0
                failure = self._load_failure or await self._recover(cause)
        self.share, self.unloading = 0, False
        if failure:
            self.refuse(failure)
        else:
            self.state, self.error = State.STOPPED, None
        self._around.changed()

    async def _recover(self, cause: str) -> str | None:
        """Wait until it is time for another process. Or, to give up, return why."""
        self._idle_crashes = 0 if self.jobs.active else self._idle_crashes + 1
        if self._idle_crashes >= _MAX_IDLE_CRASHES:
            return f"its worker crashed {self._idle_crashes} times in a row. The last time, {cause}"
        delay = min(0.25 * (2.0 ** min(self._crashes, 16) - 1), _MAX_RESTART_SECONDS)
        log.warning("%s: the worker is lost (%s); starting another in %.1f s", self.name, cause, delay)
        self.state, self.error = State.STARTING, cause
        self._crashes += 1
        self.restarts += 1
        self._around.restarted()
        self.jobs.after_crash(cause)
        self._around.changed()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), delay)
        return None

    async def _run_process(self) -> str:
        self._load_failure, self._watchdog = None, Watchdog()
        try:
            process = self._process = await Process.start(self.name, self._around.sockets, self._receive)
        except (OSError, zmq.ZMQError) as error:
            if isinstance(error, FileNotFoundError) and not shutil.which(sys.executable):
                self._around.outdated("its Python is gone")
            return f"it could not be started: {error}"
        log.info("%s: loading (process %d)", self.name, process.pid)
        if self._stop.is_set():
            process.stop()
        watching = asyncio.create_task(self._watch(process))
        cause = await process.wait()
        watching.cancel()
        self._process = self.info = self.stats = None
        self._greeted, self._told_share = False, 0
        return cause

    async def _watch(self, process: Process) -> None:
        pulse = Pulse(process.pid)
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            computing = not self._watchdog.heard and pulse.beats()
            if self.state is State.STARTING:  # loading reports nothing, and so is judged by its activity
                self._watchdog.advanced = computing or (self._greeted and not self._told_share)
                self._watchdog.heard = self._watchdog.advanced
            if verdict := self._watchdog.tick(_TICK_SECONDS, computing, self._around.hang_timeout()):
                process.kill(verdict)
            if self.jobs.review_trial():
                self._around.changed()

    def _receive(self, report: Report) -> None:
        self._watchdog.heard = True
        if type(report) is Update:
            self._take_update(report)
        elif isinstance(report, Hello):
            self._greet(report.version)
        elif isinstance(report, Ready):
            self._become_ready(report.model)
        elif isinstance(report, LoadFailed):
            self._load_failure = report.message

    def _greet(self, version: str) -> None:
        assert self._process
        self._process.link.remove_address()
        if version == VERSION:
            self._greeted = True
            self._around.changed()
        else:
            self._load_failure = "mlxd was upgraded and is restarting"
            self._process.kill(self._load_failure)
            self._around.outdated(f"the daemon is {VERSION} and a new worker is {version}")

    def _become_ready(self, info: ModelInfo) -> None:
        if self.state is not State.STARTING:
            return
        log.info("%s: ready, with a context of %d tokens", self.name, info.context)
        self.state, self.info, self.context, self.error = State.READY, info, info.context, None
        self.weight_bytes, self.last_used, self._failures = info.weight_bytes, time.monotonic(), 0
        self.jobs.dispatch(admit_new=True)  # even if held, or two models in demand would only ever load
        self._around.changed()

    def _take_update(self, update: Update) -> None:
        assert self._process
        active, generates = self.jobs.active, self.load.kind == "generate"
        for event in update.events:
            if job := active.get(event.id):
                job.deliver(event)
        if generates:
            self._process.link.rest_seconds = min(
                len(active) * _REST_SECONDS_PER_STREAM, _LONGEST_REST_SECONDS
            )
        # An embedder says nothing until a whole request is done, so each of its reports is progress.
        if update.events or not active or update.stats != self.stats or not generates:
            self._watchdog.advanced = True
        if update.stats:
            was_shrinking, self.stats = self.shrinking, update.stats
            self.context = update.stats.context
            if was_shrinking and not self.shrinking:
                self._around.changed()

    def _job_left(self, job: Job) -> None:
        self.last_used = time.monotonic()
        if job.outcome in SUCCESSES and job.operation != "load":
            self._crashes = self._idle_crashes = 0
        if not self.jobs.active:
            self._around.changed()

    def _send(self, message: bytes) -> None:
        if self._process:
            self._process.link.send(message)
