"""A server that lasts as long as commands need it.

Each such command holds a shared lock on one file. The server waits for the exclusive lock, and stops when it
gets it. So it outlives the command that started it while another still uses it, and none leaves it behind,
even if killed.
"""

import fcntl
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from ..home import Home
from .children import MLXD
from .client import Daemon, find_daemon, refuse_on_node
from .display import printable

_POLL_SECONDS = 0.02


@contextmanager
def own_server(api_key: str | None) -> Iterator[Daemon]:
    """The server that runs on this home, which is started if there is none."""
    home = Home.find()
    refuse_on_node(home)
    home.create()
    with home.users_lock.open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # waits while a temporary server stops
        started = None if home.running_url() else _start(home, api_key)
        daemon = find_daemon(None, api_key)
        if daemon is None:
            raise click.ClickException(f"The server stopped. See {home.log}")
        try:
            yield daemon
        finally:
            with suppress(BlockingIOError):  # another command still needs it
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if started:
                    started.terminate()
                    started.wait()


def stop_when_unused() -> None:
    """Runs in the temporary server, and stops it once no command needs it."""

    def wait() -> None:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.kill(os.getpid(), signal.SIGTERM)

    lock = os.open(Home.find().users_lock, os.O_RDWR)  # open until the process ends
    threading.Thread(target=wait, daemon=True).start()


def _start(home: Home, api_key: str | None) -> subprocess.Popen[bytes]:
    with tempfile.TemporaryFile() as output:
        server = subprocess.Popen(
            [*MLXD, "serve", "--temporary", "--host", "127.0.0.1", "--port", "0"],
            env=os.environ | ({"MLXD_API_KEY": api_key} if api_key else {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for the reply, not for the server
        )
        while not home.running_url():
            # It may have lost the home to a server that another command started at the same moment.
            if server.poll() is not None and home.running_url() is None:
                output.seek(0)
                cause = output.read().decode(errors="replace").strip().removeprefix("Error: ")
                raise click.ClickException(f"The server did not start: {printable(cause)}")
            time.sleep(_POLL_SECONDS)
    return server
