"""One worker process, from its start to its exit."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ....protocol.codec import decode_report
from ....protocol.events import Hello, Report
from ...worker_process import worker_command, worker_environment
from .link import WorkerLink

log = logging.getLogger(__name__)

STOP_SECONDS = 8  # added to the longest drain, this is within launchd's ExitTimeOut
_LAST_WORDS_SECONDS = 0.05  # a message can arrive just after the news of its sender's exit
_MAX_LINE = 2000


class Process:
    def __init__(self, child: asyncio.subprocess.Process, link: WorkerLink) -> None:
        self.pid, self.link = child.pid, link
        self._name, self._child = "the spare worker", child
        self._early: list[Report] = []
        self._on_report: Callable[[Report], None] = self._early.append
        self._last_line = ""
        self._verdict: str | None = None
        self._relay = asyncio.create_task(self._relay_output())
        self._deadline: asyncio.TimerHandle | None = None
        self._exit = asyncio.create_task(self._clean_up_at_exit())
        link.listen(self._receive)

    @classmethod
    async def start(cls, sockets: Path) -> "Process":
        link = WorkerLink(sockets)
        try:
            child = await asyncio.create_subprocess_exec(
                *worker_command("mlxd.worker", link.endpoint),
                stdin=asyncio.subprocess.PIPE,  # closes when the daemon dies, however it dies
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                env=worker_environment(),
            )
        except BaseException:
            link.close()
            raise
        return cls(child, link)

    @property
    def exited(self) -> bool:
        return self._child.returncode is not None

    @property
    def killed(self) -> bool:
        return self._verdict is not None

    @property
    def killed_from_outside(self) -> bool:
        """By a user or the system, and not by the daemon or a bug. After SIGTERM a worker exits with 0."""
        return not self.killed and self._child.returncode in (0, -signal.SIGTERM, -signal.SIGKILL)

    def attach(self, name: str, on_report: Callable[[Report], None]) -> None:
        """Give the process to a model. `on_report` first gets the reports that it sent as the spare."""
        self._name, self._on_report = name, on_report
        while self._early:
            on_report(self._early.pop(0))

    def stop(self, seconds: float = STOP_SECONDS) -> None:
        """It has this long to end its pass and write its cache. A later call can only shorten that."""
        loop = asyncio.get_running_loop()
        if self._deadline is None:
            self._signal(signal.SIGTERM)
        elif self._deadline.when() <= loop.time() + seconds:
            return
        else:
            self._deadline.cancel()
        self._deadline = loop.call_later(seconds, self.kill, "it did not stop in time")

    def kill(self, verdict: str) -> None:
        self._verdict = verdict
        self._signal(signal.SIGKILL)

    async def wait(self) -> str:
        """Wait for the exit, and say what ended it."""
        return await asyncio.shield(self._exit)

    async def _clean_up_at_exit(self) -> str:
        status = await self._child.wait()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        assert self._child.stdin
        self._child.stdin.close()
        self._relay.cancel()
        self.link.close()
        if self._deadline:
            self._deadline.cancel()
        if status < 0:
            return self._verdict or f"it was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"it exited with status {status}" + (
            f": {self._last_line}" if status and self._last_line else ""
        )

    def _receive(self, message: bytes) -> None:
        report = decode_report(message)
        if type(report) is Hello:
            self.link.remove_address()
        self._on_report(report)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            self._child.send_signal(number)

    async def _relay_output(self) -> None:
        assert self._child.stdout
        while True:
            with suppress(ValueError):  # a line too long for the buffer is dropped
                if not (line := await self._child.stdout.readline()):
                    return
                if text := line[:_MAX_LINE].decode(errors="replace").rstrip():
                    self._last_line = text
                    log.info("%s [%d]: %s", self._name, self.pid, text)
