"""How the daemon starts the worker's modules, which it may not import."""

import os
import subprocess
import sys
from typing import TypeVar

import msgspec

T = TypeVar("T")


def worker_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]


def worker_environment() -> dict[str, str]:
    """A checkpoint's own Python may run there, so it does not get the API key. Nor does it download."""
    environment = {key: value for key, value in os.environ.items() if key != "MLXD_API_KEY"}
    # mlx-lm and checkpoints' own code open text files with no encoding, which would mean the locale's.
    return environment | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}


def run_module(module: str, request: object, reply_type: type[T], seconds: float) -> T:
    """Blocks while the module reads JSON and prints a last line of JSON.

    Raises `OSError` or `subprocess.SubprocessError` if it does not start, fails or takes too long.
    """
    done = subprocess.run(
        worker_command(module),
        input=msgspec.json.encode(request),
        capture_output=True,
        env=worker_environment(),
        timeout=seconds,
        check=True,
    )
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=reply_type)
