"""The daemon from its start to its exit."""

import asyncio
import errno
import gc
import logging
import math
import os
import resource
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import uvloop
from aiohttp import web

from ..protocol.heap import limit_thread_heaps
from .app import build_app
from .catalog.live import LiveConfig
from .config.schema import Config
from .home import Home, StartError, under_launchd
from .logs import start_logging
from .mac import exclude_from_backups
from .pool import Pool

log = logging.getLogger(__name__)

_OPEN_FILES = 8192  # macOS starts a process with 256
_BACKLOG = 1024
_FAREWELL_SECONDS = 1  # for a client to take the error that ends its stream
_LONGEST_SERVICE_DRAIN_SECONDS = 28  # leaves workers time to stop within the job's ExitTimeOut
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def run(models: dict[str, Path], flags: dict[str, Any]) -> None:
    """Serve until SIGTERM or Ctrl-C. `models` are folders by name, and `flags` overrule the config's keys."""
    with claimed_home() as (home, lock_file):
        uvloop.run(_Server(LiveConfig(home, models, flags)).serve(lock_file))


@contextmanager
def claimed_home() -> Iterator[tuple[Home, TextIO]]:
    """Make this process the home's one server or node. The lock file is for its URL."""
    os.umask(0o077)  # workers inherit it, so all state is private
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    home = Home.find()
    try:
        home.create()
    except OSError as error:
        raise StartError(f"cannot keep state in {home.root}: {error.strerror}") from None
    with home.claim() as lock_file:
        start_logging(home.log)
        for leftover in home.sockets.iterdir():  # of a daemon that was killed while a worker started
            shutil.rmtree(leftover, ignore_errors=True)
        shutil.rmtree(home.uploads, ignore_errors=True)  # likewise
        exclude_from_backups(home.cache)
        yield home, lock_file


def drain_seconds(config: Config) -> float:
    """Past its limit launchd kills everything, which would cut replies with no error and lose the cache."""
    return min(config.drain_timeout, _LONGEST_SERVICE_DRAIN_SECONDS if under_launchd() else math.inf)


class _Server:
    def __init__(self, live: LiveConfig) -> None:
        self._live = live
        self._stop = asyncio.Event()
        self._draining: asyncio.Task[None] | None = None
        self._failure: str | None = None

    async def serve(self, lock_file: TextIO) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        pool = Pool(self._live, self._on_outdated)
        runner = web.AppRunner(
            build_app(self._live, pool),
            handler_cancellation=True,  # so a client that goes away frees its slot at once
            access_log=None,
            shutdown_timeout=_FAREWELL_SECONDS,
        )
        await runner.setup()
        tasks: list[asyncio.Task[None]] = []
        try:
            url = await self._listen(runner)
            lock_file.write(url)
            lock_file.flush()
            limit_thread_heaps()
            gc.freeze()  # what was imported stays, and collections during a stream need not walk it
            tasks += map(asyncio.create_task, (self._live.watch(), self._start(pool, url)))
            await self._stop.wait()
            log.info("stopping")
            self._draining = asyncio.create_task(pool.drain(drain_seconds(self._live.config)))
            await asyncio.wait([self._draining])
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(pool.close(), runner.cleanup())
        if self._failure:
            raise StartError(self._failure)

    async def _listen(self, runner: web.AppRunner) -> str:
        host, port = self._live.config.host, self._live.config.port
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                message = f"port {port} on {host} is already in use, perhaps by another mlxd. Try --port."
                raise StartError(message) from None
            raise StartError(f"cannot listen on {host}, port {port}: {error.strerror or error}") from None
        except UnicodeError:
            raise StartError(f"cannot listen on {host!r}: it is not a host name") from None
        host = _WILDCARDS.get(host, host)
        return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"

    async def _start(self, pool: Pool, url: str) -> None:
        names = list(self._live.command_line.models)
        failures = await pool.preload(names)
        if self._stop.is_set():
            return
        if failures and len(names) == 1:
            self._give_up(failures[0].message)
            return
        pool.started.set()
        count = len(self._live.catalog.models)
        log.info("serving %d model%s at %s", count, "" if count == 1 else "s", url)
        if not count:
            log.warning("no models were found: get one with `mlxd pull NAME`, or set model_folders")

    def _on_signal(self) -> None:
        """A second signal cuts the wait for running requests short."""
        if self._draining:
            self._draining.cancel()
        self._stop.set()

    def _on_outdated(self, cause: str) -> None:
        # launchd and systemd answer a failure by starting the new version.
        self._give_up(f"mlxd was upgraded while it ran ({cause}), and must be started again")

    def _give_up(self, failure: str) -> None:
        self._failure = self._failure or failure
        self._stop.set()
