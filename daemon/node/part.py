"""One part of a model on this node: its rank's process, from the wait for memory to its exit.

Unlike a server's worker, a part is never restarted. The leader starts all ranks afresh, and its watchdog
judges the progress of all.
"""

import asyncio
import logging
import time
from contextlib import suppress

import psutil
from msgspec.structs import replace

from ...protocol.commands import Load
from ...protocol.events import Ready
from ..catalog.live import LiveConfig
from ..pool.memory.lending import Borrower
from ..pool.memory.sizes import Sizes
from ..pool.processes.launcher import Launcher
from ..pool.processes.process import Process
from ..split.messages import SILENCE_SECONDS, PartState, Poll

log = logging.getLogger(__name__)


class HostedPart(Borrower):
    def __init__(self, name: str, load: Load, sizes: Sizes, live: LiveConfig, launcher: Launcher) -> None:
        assert load.part
        super().__init__(name, load, sizes, live, launcher)
        self.busy, self.pinned = True, False  # as its leader last said
        self.silent_seconds = 0.0  # since its leader was last heard
        self._state = PartState("waiting", port=load.part.peers[load.part.rank].port)
        self._task: asyncio.Task[None] | None = None
        self._suspended_seconds = 0.0

    @property
    def state(self) -> PartState:
        used = self.stats.memory_used if self.stats else 0
        return replace(self._state, pid=self.pid, memory_used=used, memory_budget=self.budget)

    @property
    def waiting(self) -> bool:
        return self._state.state == "waiting"

    @property
    def running(self) -> bool:
        return self._state.state in ("loading", "ready")

    @property
    def resident(self) -> bool:
        return bool(self._task and not self._task.done())

    @property
    def serving(self) -> bool:
        return self.running and self.busy

    @property
    def holds(self) -> int:
        """`busy` may be out of date, so even an idle part holds its old budget until the leader agrees."""
        return max(super().holds, self.stats.memory_budget if self.stats else 0)

    def heard(self, poll: Poll) -> None:
        self.silent_seconds, self.busy, self.pinned = 0.0, poll.busy, poll.pinned
        if poll.busy:
            self.last_used = time.monotonic()

    def note(self, **changes: object) -> None:
        self._state = replace(self._state, **changes)

    def start(self, budget: int, ceiling: int) -> None:
        self.set_budget(budget, ceiling)
        self.note(state="loading", cause="")
        self._task = asyncio.create_task(self._run_process())

    def kill(self, cause: str) -> None:
        """A rank may be deep in a collective, where only SIGKILL reaches it."""
        self._end("ended", cause)
        if self.process:
            self.process.kill(cause)

    async def exited(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    def tick(self, seconds: float) -> None:
        """The other ranks spin while they wait for this one, so these two are not left to the watchdog."""
        self.silent_seconds += seconds
        with suppress(psutil.Error):
            suspended = self.pid and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
            self._suspended_seconds = self._suspended_seconds + seconds if suspended else 0.0
        if self.silent_seconds > SILENCE_SECONDS:
            self.kill(f"its leader has been silent for {SILENCE_SECONDS} s")
        elif self._suspended_seconds >= SILENCE_SECONDS:
            self.kill(f"it has been suspended for {SILENCE_SECONDS} s")

    def _on_launch(self, process: Process) -> None:
        if not self.running:
            process.kill(self._state.cause)

    def _on_ready(self, ready: Ready) -> None:
        if self.running:
            log.info("%s: its part is ready", self.name)
            self.note(state="ready", weight_bytes=ready.model.weight_bytes)

    async def _run_process(self) -> None:
        exit = await self.run_process()
        self._end("failed" if exit.checkpoint_broken else "ended", exit.cause)
        self.budget = 0

    def _end(self, state: str, cause: str) -> None:
        if self.waiting or self.running:
            log.info("%s: its part has ended: %s", self.name, cause)
            self.note(state=state, cause=cause)
