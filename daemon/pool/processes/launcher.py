"""Starts worker processes, and keeps a spare one whose imports are done: they are half of a small load."""

import logging
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from .process import START_ERRORS, Process

log = logging.getLogger(__name__)

_SPARE_RETRY_SECONDS = 60


class Launcher:
    def __init__(self, sockets: Path, on_outdated: Callable[[str], None]) -> None:
        """`on_outdated` is called when an upgrade has replaced the code that workers are started from."""
        self.on_outdated = on_outdated
        self._sockets = sockets
        self._spare: Process | None = None
        self._retry_at = 0.0

    @property
    def spare_pid(self) -> int | None:
        return self._spare.pid if self._spare and not self._spare.exited else None

    def launch(self) -> Process:
        spare, self._spare = self._spare, None
        if spare and not spare.exited:
            return spare
        if not shutil.which(sys.executable):
            self.on_outdated("its Python is gone")
        return Process(self._sockets)

    def keep_spare(self, wanted: bool) -> None:
        if self._spare and not wanted:
            self._spare.stop()
            self._spare = None
        elif self._spare and self._spare.exited:
            log.warning("the spare worker is lost; starting another in %d s or more", _SPARE_RETRY_SECONDS)
            self._spare, self._retry_at = None, time.monotonic() + _SPARE_RETRY_SECONDS
        elif wanted and not self._spare and time.monotonic() >= self._retry_at:
            try:
                self._spare = Process(self._sockets)
            except START_ERRORS:  # the next load meets the same error, and reports it
                self._retry_at = time.monotonic() + _SPARE_RETRY_SECONDS

    async def close(self) -> None:
        if self._spare:
            self._spare.stop()
            await self._spare.exit
