"""Where mlxd keeps its state. Imports only the standard library, so that commands start fast."""

import fcntl
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

NODE_SCHEME = "node://"  # of the URL in the lock file, while it is a node that uses the home
OWNER_KEY_HEADER = "X-Owner-Key"


def under_launchd() -> bool:
    """The job's property list sets this variable."""
    return bool(os.environ.get("MLXD_SERVICE"))


class StartError(Exception):
    """The daemon cannot start, or cannot go on. The message is for its owner."""


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.toml"
        self.cache = root / "cache"
        self.checks = root / "checks"
        self.logs = root / "logs"
        self.log = self.logs / "mlxd.log"
        self.sockets = root / "sockets"
        self.uploads = root / "uploads"  # recordings, while they are transcribed
        self.history = root / "history"
        self.lock = root / "daemon.lock"  # locked while a daemon runs, and holds its URL
        self.users_lock = root / "users.lock"  # held by each command that needs a temporary daemon to stay
        # New for each daemon. A caller that can read it is the user who runs that daemon.
        self.owner_key = root / "owner.key"

    @classmethod
    def find(cls) -> "Home":
        if chosen := os.environ.get("MLXD_HOME"):
            return cls(Path(chosen).expanduser().absolute())
        if sys.platform == "darwin":
            return cls(Path.home() / "Library/Application Support/mlxd")
        return cls(Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "mlxd")

    def create(self) -> None:
        for folder in (self.root, self.cache, self.logs, self.sockets):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def running_url(self) -> str | None:
        """The address of the daemon that uses this home, if one does. Empty until it listens."""
        try:
            with self.lock.open(encoding="utf-8") as file:
                return None if _try_lock(file, fcntl.LOCK_SH) else file.read()
        except FileNotFoundError:
            return None

    def running_node(self) -> str | None:
        """Its address, if that daemon is a node."""
        url = self.running_url() or ""
        return url.removeprefix(NODE_SCHEME) if url.startswith(NODE_SCHEME) else None

    @contextmanager
    def claim(self) -> Iterator[TextIO]:
        """Takes the lock that makes this process the home's only daemon. The URL goes in the file."""
        with self.lock.open("a+", encoding="utf-8") as file:
            while _try_lock(file, fcntl.LOCK_SH):  # only a daemon's lock refuses this one
                file.truncate(0)  # first, so that nobody takes the last daemon's address for this one's
                if _try_lock(file, fcntl.LOCK_EX):
                    break
                fcntl.flock(file, fcntl.LOCK_UN)
                time.sleep(0.02)  # `running_url` holds a shared lock for a moment
            else:
                file.seek(0)
                raise StartError(
                    f"another mlxd is already running on {self.root} ({file.read() or 'still starting'}). "
                    "Stop it, or set MLXD_HOME to another folder."
                )
            self.owner_key.unlink(missing_ok=True)
            self.owner_key.touch(0o600)
            self.owner_key.write_text(secrets.token_hex(), "utf-8")
            yield file


def _try_lock(file: TextIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
