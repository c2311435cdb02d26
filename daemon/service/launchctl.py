"""Installs, starts and stops the job through `launchctl`, waiting out its races."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import ServiceError
from .job import LABEL

SYSTEM_JOBS = Path("/Library/LaunchDaemons")
STOP_SECONDS = 50  # past the job's ExitTimeOut, when launchd kills it
START_SECONDS = 15
_POLL_SECONDS = 0.1

# launchctl's exit statuses
_NO_SUCH_PROCESS = 3
_STILL_REGISTERED = 5  # also what it says when it has nothing better to say
_IN_PROGRESS = (36, 37)
_NOT_LOADED = 113
_NO_GUI_LOGIN = 125


@dataclass(frozen=True)
class JobState:
    pid: int | None
    last_exit: int | None


@dataclass(frozen=True)
class Domain:
    """Where a job lives: the user's login session, or the system, which only root may change."""

    system: bool

    @property
    def plist(self) -> Path:
        return (SYSTEM_JOBS if self.system else Path.home() / "Library/LaunchAgents") / f"{LABEL}.plist"

    @property
    def name(self) -> str:
        return "system" if self.system else f"gui/{os.getuid()}"

    @property
    def target(self) -> str:
        return f"{self.name}/{LABEL}"

    def state(self) -> JobState | None:
        """None if launchd does not hold the job. Its report has no stable format: fields may be absent."""
        report = _run(["launchctl", "print", self.target])
        if report.returncode:
            return None
        fields = dict(reversed(re.findall(r"^\s*(pid|last exit code) = (\d+)", report.stdout, re.MULTILINE)))
        pid, last_exit = (int(fields[key]) if key in fields else None for key in ("pid", "last exit code"))
        return JobState(pid, last_exit)

    def write(self, plist: bytes) -> None:
        with tempfile.NamedTemporaryFile() as draft:
            draft.write(plist)
            draft.flush()
            self._change("mkdir", "-p", str(self.plist.parent))
            # launchd ignores a job that anyone but its owner can write.
            self._change("install", "-m", "644", draft.name, str(self.plist))

    def remove(self) -> None:
        self.stop()
        if self.plist.exists():
            self._change("rm", "-f", str(self.plist))

    def start(self) -> None:
        if self.state():
            if self._change("launchctl", "kickstart", self.target, harmless=(_NOT_LOADED, *_IN_PROGRESS)):
                return
            self.stop()  # it was on its way out
        self._change("launchctl", "enable", self.target)  # a disabled label cannot be loaded
        busy = _STILL_REGISTERED, *_IN_PROGRESS
        self._change("launchctl", "bootstrap", self.name, str(self.plist), busy=busy)

    def stop(self) -> None:
        """Return once the job is gone. `bootout` returns long before that."""
        if self.state():
            leaving = _NO_SUCH_PROCESS, _NOT_LOADED, *_IN_PROGRESS
            self._change("launchctl", "bootout", self.target, busy=_IN_PROGRESS, harmless=leaving)
            if not wait_until(lambda: not self.state(), STOP_SECONDS):
                raise ServiceError(f"launchd has not stopped {self.target} after {STOP_SECONDS} seconds.")

    def _change(self, *command: str, busy: tuple[int, ...] = (), harmless: tuple[int, ...] = ()) -> bool:
        """Whether it succeeded. A `busy` status is tried again, and any other but a `harmless` one raises."""
        words = ["sudo", *command] if self.system and os.geteuid() else list(command)
        deadline = time.monotonic() + START_SECONDS
        while (result := _run(words)).returncode in busy and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if result.returncode == _NO_GUI_LOGIN:
            raise ServiceError(
                "You are not logged in at this Mac's screen, so there is no session to run an agent in. "
                "Use `mlxd service install --system`, which needs no login."
            )
        if result.returncode not in (0, *harmless):
            said = (result.stderr or result.stdout).strip()
            raise ServiceError(f"`{' '.join(words)}` failed with status {result.returncode}: {said}")
        return result.returncode == 0


AGENT, SYSTEM = Domain(system=False), Domain(system=True)


def installed() -> Domain | None:
    return next((domain for domain in (AGENT, SYSTEM) if domain.plist.exists()), None)


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_met


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
