"""Starts worker processes, and notices when an upgrade has replaced the code that they start from."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from .process import Process


class Launcher:
    def __init__(self, sockets: Path, on_outdated: Callable[[str], None]) -> None:
        self.on_outdated = on_outdated
        self._sockets = sockets

    async def launch(self) -> Process:
        try:
            return await Process.start(self._sockets)
        except FileNotFoundError:
            if not shutil.which(sys.executable):
                self.on_outdated("its Python is gone")
            raise
