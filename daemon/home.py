"""Where mlxd keeps its state. Imports only the standard library, so that commands start fast."""

import fcntl
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

NODE_SCHEME = "node://"  # of the URL in the lock file, while it is a node that uses the home
OWNER_KEY_HEADER = "X-Owner-Key"
_LOCK_TRIES = 5  # `running_url` holds the lock for a moment, and must not be taken for a daemon


def under_launchd() -> bool:
    """The job's property list sets this variable."""
    return bool(os.environ.get("MLXD_SERVICE"))


class StartError(Exception):
    """The daemon cannot start, or cannot go on. The message is for its owner."""


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def find(cls) -> "Home":
        if chosen := os.environ.get("MLXD_HOME"):
            return cls(Path(chosen).expanduser().absolute())
        if sys.platform == "darwin":
            return cls(Path.home() / "Library/Application Support/mlxd")
        return cls(Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "mlxd")

    @property
    def config(self) -> Path:
        return self.root / "config.toml"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def checks(self) -> Path:
        return self.root / "checks"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def log(self) -> Path:
        return self.logs / "mlxd.log"

    @property
    def sockets(self) -> Path:
        return self.root / "sockets"

    @property
    def lock(self) -> Path:
        """Locked while a daemon runs, and holds its URL."""
        return self.root / "daemon.lock"

    @property
    def users_lock(self) -> Path:
        """Held by each command that needs a temporary daemon to stay."""
        return self.root / "users.lock"

    @property
    def history(self) -> Path:
        return self.root / "history"

    @property
    def owner_key(self) -> Path:
        """New for each daemon. A caller that can read it is the user who runs that daemon."""
        return self.root / "owner.key"

    def create(self) -> None:
        for folder in (self.root, self.cache, self.logs, self.sockets):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def running_url(self) -> str | None:
        """The address of the daemon that uses this home, if one does."""
        try:
            with self.lock.open(encoding="utf-8") as file:
                return None if _try_lock(file, fcntl.LOCK_SH) else file.read() or None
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
            for _ in range(_LOCK_TRIES):
                if _try_lock(file, fcntl.LOCK_EX):
                    break
                time.sleep(0.02)
            else:
                file.seek(0)
                raise StartError(
                    f"another mlxd is already running on {self.root} ({file.read() or 'still starting'}). "
                    "Stop it, or set MLXD_HOME to another folder."
                )
            file.truncate(0)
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
