"""Running another `mlxd`, or any other program, without leaving it behind."""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MLXD = [sys.executable, "-P", "-m", "mlxd.daemon.cli"]


@contextmanager
def child(command: list[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """The process ends with the block, also when this one gets SIGTERM or Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
            try:
                yield process
            finally:
                process.terminate()
    finally:
        signal.signal(signal.SIGTERM, previous)
