"""One worker process while it holds a model: the handshake, its reports, and the watch for a hang.

A server's workers and a node's parts both use it. It never writes its owner's state, and only passes on the
reports that may change it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from ...protocol.codec import VERSION, encode
from ...protocol.commands import Load, SetBudget
from ...protocol.events import Hello, LoadFailed, Ready, Report, Update
from ..config.live import LiveConfig
from .launcher import Launcher
from .process import Process
from .watchdog import ActivityProbe, Watchdog

_TICK_SECONDS = 0.5


@dataclass(frozen=True)
class Exit:
    """How a run ended, or why it never began."""

    cause: str
    fatal: bool = False  # another process would fail too, so the model is refused for a while
    unloadable: bool = False  # the checkpoint itself is at fault
    from_outside: bool = False  # a user or the system killed the process
    blameless: bool = False  # no request can have caused it
    until_cured: Callable[[], Awaitable[None]] | None = None  # returns once the cause has gone


class RunOwner(Protocol):
    def load_command(self) -> Load: ...

    def on_ready(self, ready: Ready) -> None: ...

    def on_update(self, update: Update) -> None: ...

    def expects_progress(self) -> bool:
        """Whether a process that reports but computes nothing is hung."""
        ...


class Run:
    def __init__(self, process: Process, owner: RunOwner, launcher: Launcher) -> None:
        self.process = process
        self._owner, self._launcher = owner, launcher
        self._watchdog, self._probe = Watchdog(), ActivityProbe(process.pid)
        self._load_sent = self._ready = False
        self._failure: Exit | None = None

    async def until_exit(self, name: str, live: LiveConfig) -> Exit:
        self.process.attach(name, self._receive)
        watching = asyncio.create_task(self._watch(live))
        try:
            cause = await self.process.wait()
        finally:
            watching.cancel()
        return self._failure or Exit(cause, from_outside=self.process.killed_from_outside)

    def set_budget(self, budget: int, ceiling: int) -> None:
        if self._load_sent:  # otherwise the load will carry it
            self.process.link.send(encode(SetBudget(budget, ceiling)))

    async def _watch(self, live: LiveConfig) -> None:
        watchdog = self._watchdog
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            computing = not watchdog.heard and self._probe.active()
            if not self._ready:  # a load sends no reports, so it is judged by its activity
                watchdog.heard = computing
                watchdog.advanced = computing and self._load_sent  # connecting is no progress
            if verdict := watchdog.tick(_TICK_SECONDS, computing, live.config.hang_timeout):
                self.process.kill(verdict)

    def _receive(self, report: Report) -> None:
        self._watchdog.heard = True
        match report:
            case Update():
                self._owner.on_update(report)
                self._watchdog.observe(report, idle=not self._owner.expects_progress())
            case Hello(version) if version != VERSION:
                self._failure = Exit("mlxd was upgraded and is restarting", fatal=True)
                self.process.kill(self._failure.cause)
                self._launcher.on_outdated(f"the daemon is {VERSION} and a new worker is {version}")
            case Hello():
                self.process.link.send(encode(self._owner.load_command()))
                self._load_sent = True
            case Ready():
                self._ready = True
                self._owner.on_ready(report)
            case LoadFailed(message):
                self._failure = Exit(message, fatal=True, unloadable=True)
