"""The machine, in a line that a report can quote."""

import os
import platform
import subprocess

import psutil

from ..mac import ON_MAC


def describe_machine() -> str:
    if ON_MAC:
        chip = subprocess.check_output(
            ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], encoding="utf-8"
        ).strip()
        system = f"macOS {platform.mac_ver()[0]}"
    else:
        chip, system = platform.machine(), platform.system()
    return f"{chip}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB, {system}"
