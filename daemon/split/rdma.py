"""Whether JACCL can join the Macs: each pair needs a Thunderbolt cable with RDMA at both ends."""

import shutil
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Interface

import psutil

from .messages import RdmaPort


def own_ports() -> list[RdmaPort]:
    """Blocks. macOS names the RDMA device of the interface en2 `rdma_en2`."""
    listed = []
    if program := shutil.which("ibv_devices"):
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run(
                [program], capture_output=True, encoding="utf-8", timeout=5
            ).stdout.split()
    return [
        RdmaPort(f"rdma_{name}", f"{address.address}/{address.netmask}")
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if f"rdma_{name}" in listed and address.family == socket.AF_INET and address.netmask
    ]


def mesh(ports: Sequence[Sequence[RdmaPort]]) -> list[tuple[str | None, ...]] | None:
    """Each rank's device towards each other, or None if some pair has no cable that is plainly theirs.

    The two ends of a cable are known by their subnet, in which no third Mac may be.
    """
    subnets = [{IPv4Interface(port.interface).network: port.device for port in own} for own in ports]

    def device(own: int, other: int) -> str | None:
        cables = [
            subnet
            for subnet in subnets[own].keys() & subnets[other].keys()
            if sum(IPv4Interface(port.interface).network == subnet for each in ports for port in each) == 2
        ]
        return subnets[own][min(cables)] if cables and own != other else None

    devices = [tuple(device(own, other) for other in range(len(ports))) for own in range(len(ports))]
    return devices if all(row.count(None) == 1 for row in devices) else None
