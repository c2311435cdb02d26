"""What a server and a node do alike: claim the home, run until they must stop, and report a failure."""

import asyncio
import os
import resource
import shutil
import signal
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TextIO

import uvloop

from .catalog.live import LiveConfig
from .home import Home, StartError
from .logs import start_logging
from .mac import exclude_from_backups

_OPEN_FILES = 8192  # macOS starts a process with 256


class Lifetime:
    def __init__(self, lock_file: TextIO) -> None:
        self.stopping = asyncio.Event()
        self.failure: str | None = None
        self._lock_file = lock_file

    def announce(self, url: str) -> None:
        """Commands find the daemon by the address in its lock file."""
        print(url, end="", file=self._lock_file, flush=True)

    def give_up(self, failure: str) -> None:
        """launchd and systemd answer a failure by starting the daemon afresh."""
        self.failure = self.failure or failure
        self.stopping.set()

    def on_outdated(self, cause: str) -> None:
        self.give_up(f"mlxd was upgraded while it ran ({cause}), and must be started again")


Serve = Callable[[LiveConfig, Lifetime], Coroutine[Any, Any, None]]


def run_daemon(serve: Serve, models: dict[str, Path], flags: dict[str, Any]) -> None:
    """Runs `serve` as the home's one daemon. `models` are folders by name. `flags` overrule the config."""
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
        for leftover in [*home.sockets.iterdir(), home.uploads]:  # of a daemon that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        exclude_from_backups(home.cache)
        lifetime = Lifetime(lock_file)
        uvloop.run(serve(LiveConfig(home, models, flags), lifetime))
    if lifetime.failure:
        raise StartError(lifetime.failure)


def on_stop_signal(callback: Callable[[], object]) -> None:
    """From now on, SIGTERM and Ctrl-C call this."""
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, callback)
