"""Runs one model's process: its launch, the handshake, its reports, and the watch for a hang.

A server's workers and a node's parts both build on this.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import zmq
from msgspec.structs import replace

from ....protocol.codec import VERSION, encode
from ....protocol.commands import Load, SetBudget
from ....protocol.events import Hello, LoadFailed, Ready, Report, Stats, Update
from ...catalog.live import LiveConfig
from .launcher import Launcher
from .process import Process
from .watchdog import ActivityProbe, Watchdog

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5


@dataclass(frozen=True)
class Exit:
    """How a run ended, or why it never began."""

    cause: str
    fatal: bool = False  # another process would fail too, so the model is refused for a while
    checkpoint_broken: bool = False  # the checkpoint itself is at fault
    from_outside: bool = False  # a user or the system killed the process
    killed: bool = False  # the daemon did


class ProcessOwner(ABC):
    def __init__(self, name: str, load: Load, live: LiveConfig, launcher: Launcher) -> None:
        self.name, self.load = name, load
        self.process: Process | None = None
        self.stats: Stats | None = None  # the last that the process has sent
        self.budget = self.ceiling = 0
        self._live, self._launcher = live, launcher
        self._begin_run()

    @abstractmethod
    def _on_launch(self, process: Process) -> None:
        """End the process if it is no longer wanted: its launch took a while."""

    @abstractmethod
    def _on_ready(self, ready: Ready) -> None: ...

    def _on_update(self, update: Update) -> None:
        self.stats = update.stats or self.stats

    def _expects_progress(self) -> bool:
        """Whether a process that reports but computes nothing is hung."""
        return False

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None

    async def run_process(self) -> Exit:
        try:
            process = self.process = await self._launcher.launch()
        except (OSError, zmq.ZMQError) as error:
            return Exit(f"it could not be started: {error}")
        log.info("%s: loading (process %d)", self.name, process.pid)
        self._begin_run()
        process.attach(self.name, partial(self._receive, process))
        self._on_launch(process)
        watching = asyncio.create_task(self._watch(process))
        cause = await process.wait()
        watching.cancel()
        self.process = self.stats = None
        return self._failure or Exit(cause, from_outside=process.killed_from_outside, killed=process.killed)

    def set_budget(self, budget: int, ceiling: int) -> None:
        if (budget, ceiling) != (self.budget, self.ceiling):
            self.budget, self.ceiling = budget, ceiling
            if self.process and self._load_sent:  # otherwise the load will carry it
                self.process.link.send(encode(SetBudget(budget, ceiling)))

    def _begin_run(self) -> None:
        self._watchdog = Watchdog()
        self._load_sent = self._ready = False
        self._failure: Exit | None = None

    async def _watch(self, process: Process) -> None:
        watchdog, probe = self._watchdog, ActivityProbe(process.pid)
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            computing = not watchdog.heard and probe.active()
            if not self._ready:  # a load sends no reports, so it is judged by its activity
                watchdog.heard = computing
                watchdog.advanced = computing and self._load_sent  # connecting is no progress
            if verdict := watchdog.tick(_TICK_SECONDS, computing, self._live.config.hang_timeout):
                process.kill(verdict)

    def _receive(self, process: Process, report: Report) -> None:
        self._watchdog.heard = True
        match report:
            case Update():
                self._on_update(report)
                self._watchdog.observe(report, idle=not self._expects_progress())
            case Hello(version) if version != VERSION:
                self._failure = Exit("mlxd was upgraded and is restarting", fatal=True)
                process.kill(self._failure.cause)
                self._launcher.on_outdated(f"the daemon is {VERSION} and a new worker is {version}")
            case Hello():
                load = replace(self.load, memory_budget=self.budget, memory_ceiling=self.ceiling)
                process.link.send(encode(load))
                self._load_sent = True
            case Ready():
                self._ready = True
                self._on_ready(report)
            case LoadFailed(message):
                self._failure = Exit(message, fatal=True, checkpoint_broken=True)
