"""One part of a model on this node: its rank's process, from the wait for memory to its exit.

Unlike a server's worker, a part is never restarted. The leader starts all ranks afresh, and its watchdog
judges the progress of all.
"""

import logging
import time
from contextlib import suppress
from typing import Literal

import psutil
from msgspec.structs import replace

from ...protocol.commands import Load
from ...protocol.events import Ready
from ..catalog.catalog import ServedModel
from ..catalog.live import LiveConfig
from ..pool.base_worker import BaseWorker
from ..pool.memory.sizes import Sizes
from ..pool.processes.launcher import Launcher
from ..split.messages import SILENCE_SECONDS, PartState, Poll

log = logging.getLogger(__name__)


class HostedPart(BaseWorker):
    def __init__(
        self, model: ServedModel, load: Load, sizes: Sizes, live: LiveConfig, launcher: Launcher
    ) -> None:
        assert load.part
        super().__init__(model.name, load, sizes, live, launcher)
        self._model = model
        self.status = PartState("waiting", port=load.part.peers[load.part.rank].port)
        self.standing = Poll(busy=True, pinned=False)  # as its leader last said
        self.silent_seconds = 0.0  # since its leader was last heard
        self._suspended_seconds = 0.0

    @property
    def waiting(self) -> bool:
        return self.status.state == "waiting"

    @property
    def running(self) -> bool:
        return self.status.state in ("loading", "ready")

    @property
    def serving(self) -> bool:
        return self.running and self.standing.busy

    @property
    def ready(self) -> bool:
        return self.status.state == "ready"

    @property
    def position(self) -> tuple[str, int] | None:
        return self.standing.position

    @property
    def can_resume(self) -> bool:
        """Once either Mac's files have been replaced, a reply that is paused could never finish."""
        return self.standing.can_resume and self._live.catalog.has_files(self._model)

    @property
    def holds(self) -> int:
        """`busy` may be out of date, so even an idle part holds its old budget until the leader agrees."""
        return max(super().holds, self.stats.memory_budget if self.stats else 0)

    def report(self) -> PartState:
        used = self.stats.memory_used if self.stats else 0
        return replace(self.status, pid=self.pid, memory_used=used, memory_budget=self.budget)

    def heard(self, poll: Poll) -> None:
        self.silent_seconds, self.standing, self.pinned = 0.0, poll, poll.pinned
        if poll.busy:
            self.last_used = time.monotonic()

    def start(self, budget: int, ceiling: int) -> None:
        self.status.state, self.status.cause = "loading", ""
        super().start(budget, ceiling)

    def end(self, cause: str, state: Literal["ended", "failed"] = "ended") -> None:
        if self.waiting or self.running:
            log.info("%s: its part has ended: %s", self.name, cause)
            self.status.state, self.status.cause = state, cause
        if self.process:
            self.process.kill(cause)  # a rank may be deep in a collective, where only SIGKILL reaches it

    def tick(self, seconds: float) -> None:
        """The other ranks spin while they wait for this one, so these two are not left to the watchdog."""
        self.silent_seconds += seconds
        with suppress(psutil.Error):
            suspended = self.pid and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
            self._suspended_seconds = self._suspended_seconds + seconds if suspended else 0.0
        if self.silent_seconds > SILENCE_SECONDS:
            self.end(f"its leader has been silent for {SILENCE_SECONDS} s")
        elif self._suspended_seconds >= SILENCE_SECONDS:
            self.end(f"it has been suspended for {SILENCE_SECONDS} s")

    async def _run(self) -> None:
        if self.running:
            exit = await self.run_process()
            self.end(exit.cause, "failed" if exit.checkpoint_broken else "ended")
        self.budget = 0

    def _on_ready(self, ready: Ready) -> None:
        log.info("%s: its part is ready", self.name)
        self.status.state, self.status.weight_bytes = "ready", ready.model.weight_bytes
