"""Starts worker processes, and keeps a spare one whose imports are done: they are half of a small load."""

import asyncio
import logging
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import zmq

from .process import Process

log = logging.getLogger(__name__)

_SPARE_RETRY_SECONDS = 60


class Launcher:
    def __init__(self, sockets: Path, on_outdated: Callable[[str], None]) -> None:
        """`on_outdated` is called when an upgrade has replaced the code that workers are started from."""
        self.on_outdated = on_outdated
        self._sockets = sockets
        self._spare: Process | None = None
        self._lock = asyncio.Lock()  # held while the spare starts or stops
        self._wanted = False
        self._keeper: asyncio.Task[None] | None = None
        self._retry_at = 0.0

    @property
    def spare_pid(self) -> int | None:
        return self._spare.pid if self._spare and not self._spare.exited else None

    async def launch(self) -> Process:
        async with self._lock:
            spare, self._spare, self._wanted = self._spare, None, False
        if spare and not spare.exited:
            return spare
        try:
            return await Process.start(self._sockets)
        except FileNotFoundError:
            if not shutil.which(sys.executable):
                self.on_outdated("its Python is gone")
            raise

    def keep_spare(self, wanted: bool) -> None:
        if self._spare and self._spare.exited and self._wanted:
            log.warning("the spare worker is lost; starting another in %d s or more", _SPARE_RETRY_SECONDS)
            self._spare, self._retry_at = None, time.monotonic() + _SPARE_RETRY_SECONDS
        self._wanted = wanted and time.monotonic() >= self._retry_at
        if self._wanted != bool(self._spare) and (self._keeper is None or self._keeper.done()):
            self._keeper = asyncio.create_task(self._keep())

    async def close(self) -> None:
        self.keep_spare(False)
        if self._keeper:
            await self._keeper

    async def _keep(self) -> None:
        async with self._lock:
            while self._wanted != bool(self._spare):
                if self._spare:
                    self._spare.stop()
                    await self._spare.wait()
                    self._spare = None
                    continue
                try:
                    self._spare = await Process.start(self._sockets)
                except (OSError, zmq.ZMQError):  # the next load meets the same error, and reports it
                    self._wanted, self._retry_at = False, time.monotonic() + _SPARE_RETRY_SECONDS
