"""One worker process, from its start to its exit."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import zmq

from ....protocol.codec import decode_report
from ....protocol.events import Hello, Report
from ...catalog.deadline import in_own_thread
from ...worker_process import worker_command, worker_environment
from .link import WorkerLink

log = logging.getLogger(__name__)

START_ERRORS = OSError, zmq.ZMQError
STOP_SECONDS = 8  # added to the longest drain, this is within launchd's ExitTimeOut
_LAST_WORDS_SECONDS = 0.05  # its last line of output can arrive just after the news of a process's exit
_MAX_LINE = 2000


@dataclass(frozen=True)
class Exit:
    """How a process ended, or why it never began."""

    cause: str
    fatal: bool = False  # another process would fail too, so the model is refused for a while
    checkpoint_broken: bool = False  # the checkpoint itself is at fault
    from_outside: bool = False  # a user or the system killed the process
    killed: bool = False  # the daemon did


class Process:
    """It starts at once, not in a coroutine, so that nothing can change between a plan and its process."""

    def __init__(self, sockets: Path) -> None:
        self.link = WorkerLink(sockets)
        command = worker_command("mlxd.worker", self.link.endpoint)
        try:
            # Its input closes when the daemon dies, however it dies, and that ends the worker.
            self._child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=worker_environment())
        except OSError:
            self.link.close()
            raise
        self.pid = self._child.pid
        self.hello: Hello | None = None  # once it has connected, and takes commands
        self.failure: Exit | None = None  # known from its reports, which say more than its exit status
        self.exit = asyncio.create_task(self._clean_up_at_exit())
        self._name = "the spare worker"
        self._on_report: Callable[[Report], None] = lambda report: None
        self._last_line = ""
        self._verdict: str | None = None
        self._deadline: asyncio.TimerHandle | None = None
        threading.Thread(target=self._relay_output, daemon=True).start()
        self.link.listen(self._receive)

    @property
    def exited(self) -> bool:
        return self._child.returncode is not None

    def attach(self, name: str, on_report: Callable[[Report], None]) -> None:
        """Give the process to a model. `on_report` first gets any `Hello` that it sent as the spare."""
        self._name, self._on_report = name, on_report
        if self.hello:
            on_report(self.hello)

    def stop(self, seconds: float = STOP_SECONDS) -> None:
        """It has this long to end its pass and write its cache. A later call can only shorten that."""
        loop = asyncio.get_running_loop()
        if self._deadline is None:
            self._child.terminate()
        elif self._deadline.when() <= loop.time() + seconds:
            return
        else:
            self._deadline.cancel()
        self._deadline = loop.call_later(seconds, self.kill, "it did not stop in time")

    def kill(self, verdict: str) -> None:
        self._verdict = self._verdict or verdict
        self._child.kill()

    async def _clean_up_at_exit(self) -> Exit:
        status = await asyncio.wrap_future(in_own_thread(self._child.wait))
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        await self.link.drain()
        assert self._child.stdin
        self._child.stdin.close()
        self.link.close()
        if self._deadline:
            self._deadline.cancel()
        return self.failure or self._explain(status)

    def _explain(self, status: int) -> Exit:
        if status < 0:
            cause = self._verdict or f"it was ended by signal {-status} ({signal.strsignal(-status)})"
        else:
            last_words = f": {self._last_line}" if status and self._last_line else ""
            cause = f"it exited with status {status}{last_words}"
        asked_to_end = status in (0, -signal.SIGTERM, -signal.SIGKILL)  # after SIGTERM a worker exits with 0
        return Exit(cause, from_outside=asked_to_end and not self._verdict, killed=bool(self._verdict))

    def _receive(self, message: bytes) -> None:
        report = decode_report(message)
        if type(report) is Hello:
            self.hello = report
            self.link.remove_address()
        self._on_report(report)

    def _relay_output(self) -> None:
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                if text := line[:_MAX_LINE].decode(errors="replace").rstrip():
                    self._last_line = text
                    log.info("%s [%d]: %s", self._name, self.pid, text)
