"""Opens MLX's group of ranks: the ring over TCP, or JACCL over Thunderbolt.

Neither authenticates. So a rank listens only once all have loaded, only at its own address in the split, and
only until its neighbour has connected. Then each rank shows that it knows the load's secret.
"""

import hmac
import json
import os
import signal
import socket
import tempfile
import time

import mlx.core as mx

from ...protocol.split import Part

_OPEN_SECONDS = 45  # MLX gives up on connecting after about 30, and never on accepting
_HEAD_START_SECONDS = 0.1


def reserve_port(part: Part) -> socket.socket:
    """A port for `open_group`. It takes no connections, and must be closed first."""
    holder = socket.socket()
    holder.bind((part.peers[part.rank].address, 0))
    return holder


def open_group(part: Part, ports: list[int]) -> mx.distributed.Group:
    addresses = [f"{peer.address}:{port}" for peer, port in zip(part.peers, ports, strict=True)]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".json") as file:
        os.environ["MLX_RANK"] = str(part.rank)
        if part.backend == "ring":
            json.dump([[address] for address in addresses], file)
            os.environ["MLX_HOSTFILE"] = file.name
        else:
            json.dump([peer.devices for peer in part.peers], file)
            os.environ |= {"MLX_IBV_DEVICES": file.name, "MLX_JACCL_COORDINATOR": addresses[0]}
        file.flush()
        if part.rank == len(part.peers) - 1:  # it connects first, and a try that is too early costs a second
            time.sleep(_HEAD_START_SECONDS)
        signal.alarm(_OPEN_SECONDS)  # ends the process, as nothing else interrupts these calls
        try:
            group = mx.distributed.init(strict=True, backend=part.backend)
            shown = mx.distributed.all_gather(
                mx.array(_proof(part, part.rank), mx.uint8), group=group
            ).tolist()
        finally:
            signal.alarm(0)
    if shown != [byte for rank in range(len(part.peers)) for byte in _proof(part, rank)]:
        raise ConnectionError("something that is not one of the model's Macs joined their ring")
    return group


def _proof(part: Part, rank: int) -> list[int]:
    return list(hmac.digest(part.secret, b"rank %d" % rank, "sha256"))
