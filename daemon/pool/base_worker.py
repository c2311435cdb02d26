"""What a server's worker and a node's part share: a process, its handshake and watchdog, and its memory."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from ...protocol.codec import VERSION, encode
from ...protocol.commands import Load, SetBudget
from ...protocol.events import Hello, LoadFailed, Ready, Report, Stats, Update
from ..catalog.catalog import ServedModel
from ..catalog.live import LiveConfig
from .memory.sizes import Sizes
from .processes.launcher import Launcher
from .processes.process import START_ERRORS, Exit, Process
from .processes.watchdog import ActivityProbe, Watchdog

log = logging.getLogger(__name__)

W = TypeVar("W", bound="BaseWorker")

_TICK_SECONDS = 0.5


class BaseWorker(ABC):
    def __init__(self, name: str, load: Load, sizes: Sizes, live: LiveConfig, launcher: Launcher) -> None:
        self.name, self.load, self.sizes = name, load, sizes
        self.models: list[ServedModel] = []  # the names in a server's catalog that it serves
        self.pinned = False
        self.last_used = time.monotonic()
        self.budget = self.ceiling = 0
        self.process: Process | None = None
        self.stats: Stats | None = None  # the last that the process has sent
        self._live, self._launcher = live, launcher
        self._task: asyncio.Task[None] | None = None

    @property
    @abstractmethod
    def running(self) -> bool:
        """Whether it is loading or loaded, and has not been told to stop."""

    @property
    @abstractmethod
    def serving(self) -> bool:
        """Whether its process has requests."""

    @property
    @abstractmethod
    def ready(self) -> bool: ...

    @property
    @abstractmethod
    def position(self) -> tuple[str, int] | None:
        """The id of its oldest request, if that has begun, and how many tokens the reply has."""

    @abstractmethod
    async def _run(self) -> None:
        """All that follows `start`, until it has given its memory back."""

    @abstractmethod
    def _on_ready(self, ready: Ready) -> None: ...

    def _on_update(self, update: Update) -> None:
        self.stats = update.stats or self.stats

    def _expects_progress(self) -> bool:
        """Whether a process that reports but computes nothing is hung."""
        return False

    @property
    def resident(self) -> bool:
        """Whether it has been started, and has not yet given its memory back."""
        return bool(self._task and not self._task.done())

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None

    @property
    def stalled(self) -> bool:
        """None of its requests can run under its budget."""
        if not (self.stats and self.serving):
            return False
        return self.stats.memory_needed > max(self.stats.memory_budget, self.budget)

    @property
    def memory_full(self) -> bool:
        """Some of its requests cannot run under its budget."""
        return bool(self.stats and self.serving and self.stats.memory_full)

    @property
    def holds(self) -> int:
        """The memory that it has, or may yet take. A lower budget counts once the process keeps to it."""
        if not self.stats:
            return self.budget
        return max(self.budget, self.stats.memory_used, self.stats.memory_budget if self.serving else 0)

    def start(self, budget: int, ceiling: int) -> None:
        self.budget, self.ceiling = budget, ceiling
        self._task = asyncio.create_task(self._run())

    async def stopped(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    def set_budget(self, budget: int, ceiling: int) -> None:
        if (budget, ceiling) != (self.budget, self.ceiling):
            self.budget, self.ceiling = budget, ceiling
            self._send(encode(SetBudget(budget, ceiling)))  # if it is too early for this, `Load` carries it

    async def run_process(self) -> Exit:
        try:
            process = self.process = self._launcher.launch()
        except START_ERRORS as error:
            return Exit(f"it could not be started: {error}")
        log.info("%s: loading (process %d)", self.name, process.pid)
        watchdog, probe = Watchdog(loading=True), ActivityProbe(process.pid)
        process.attach(self.name, partial(self._receive, process, watchdog))
        while not process.exited:
            await asyncio.wait([process.exit], timeout=_TICK_SECONDS)
            computing = not watchdog.heard and probe.active()
            if watchdog.loading:  # a load sends no reports, so it is judged by its activity
                watchdog.advanced = computing and bool(process.hello)  # connecting is no progress
            if verdict := watchdog.tick(_TICK_SECONDS, computing, self._live.config.hang_timeout):
                process.kill(verdict)
        exit = await process.exit
        self.process = self.stats = None
        return exit

    def _send(self, message: bytes) -> None:
        if self.process and self.process.hello:
            self.process.link.send(message)

    def _receive(self, process: Process, watchdog: Watchdog, report: Report) -> None:
        watchdog.heard = True
        match report:
            case Update():
                self._on_update(report)
                watchdog.observe(report, idle=not self._expects_progress())
            case Hello(version) if version != VERSION:
                process.failure = Exit("mlxd was upgraded and is restarting", fatal=True)
                process.kill(process.failure.cause)
                self._launcher.on_outdated(f"the daemon is {VERSION} and a new worker is {version}")
            case Hello():
                load = replace(self.load, memory_budget=self.budget, memory_ceiling=self.ceiling)
                self._send(encode(load))
            case Ready():
                watchdog.loading = False
                if self.running:
                    self._on_ready(report)
            case LoadFailed(message):
                process.failure = Exit(message, fatal=True, checkpoint_broken=True)
