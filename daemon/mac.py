"""What mlxd asks of macOS. On other systems, nothing is asked."""

import asyncio
import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

ON_MAC = sys.platform == "darwin"

_LINGER_SECONDS = 20  # an agent's next request is seconds away, and should not cost a new process
_ASK_CHIP = ("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
_ASK_METAL = "import mlx.core as mx; print(mx.device_info().get('max_recommended_working_set_size', 0))"


class StayAwake:
    """Blocks idle sleep while any `with stay_awake:` block is open on the event loop, and shortly after."""

    def __init__(self, linger_seconds: float = _LINGER_SECONDS) -> None:
        self._linger_seconds = linger_seconds
        self._holders = 0
        self._caffeinate: subprocess.Popen[bytes] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        if self._timer:
            self._timer.cancel()
        if ON_MAC and not self._caffeinate:
            # With -w it ends when the daemon does, even after SIGKILL.
            self._caffeinate = subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])
        self._holders += 1

    def __exit__(self, *_: object) -> None:
        self._holders -= 1
        if self._caffeinate and not self._holders:
            self._timer = asyncio.get_running_loop().call_later(self._linger_seconds, self._allow_sleep)

    def _allow_sleep(self) -> None:
        assert self._caffeinate
        self._caffeinate.kill()
        self._caffeinate.wait()
        self._caffeinate = None


def exclude_from_backups(folder: Path) -> None:
    """Keep Time Machine away from an existing folder. Returns at once, since `tmutil` can take seconds."""
    if ON_MAC:
        subprocess.Popen(["tmutil", "addexclusion", str(folder)])


def recommended_working_set() -> int | None:
    """The bytes that Metal can use without harm, or None without Metal. Blocks for under a second."""
    if not ON_MAC:
        return None
    # Asked of a short-lived process, so that the daemon never loads MLX.
    answer = subprocess.run([sys.executable, "-P", "-c", _ASK_METAL], capture_output=True, encoding="utf-8")
    return int(answer.stdout or 0) or None


def describe_machine() -> str:
    """In a line that a report can quote."""
    chip, system = platform.machine(), platform.system()
    if ON_MAC:
        chip = subprocess.check_output(_ASK_CHIP, encoding="utf-8").strip()
        system = f"macOS {platform.mac_ver()[0]}"
    return f"{chip}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB, {system}"
