"""A leader's connection to one node, for one load of one model. Once lost, it is not made again."""

import asyncio
import socket
import time
from typing import TypeVar

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from ...protocol.codec import encode
from ...protocol.curve import prove
from .. import mac
from . import NodeLost, SplitError
from .messages import MAX_MESSAGE_BYTES, SILENCE_SECONDS, Handshake, Refusal, Request, decode_reply
from .sameness import check_versions, versions

T = TypeVar("T")

_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_TICK_SECONDS = 0.5
_NOT_LISTENING = "does not take connections: start `mlxd node` there, with this address as --host"


class NodeClient:
    def __init__(self, node: str, secret: bytes) -> None:
        self.node, self.name = node, f"the node {node}"
        self.address = self.own_address = ""  # IPv4: the node's, and this Mac's on the way to it
        self.round_trip = 0.0  # of the last request
        self.lost: NodeLost | None = None
        self._greeted = False
        self._socket = zmq.asyncio.Context.instance().socket(zmq.DEALER)
        self._socket.linger, self._socket.reconnect_ivl = 0, -1
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        # Heartbeats go on during a slow request, such as one that waits for a disk to wake.
        self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = 1000, SILENCE_SECONDS * 1000
        prove(self._socket, secret)
        self._monitor = self._socket.get_monitor_socket(_EVENTS)
        self._poller = zmq.asyncio.Poller()
        for each in (self._socket, self._monitor):
            self._poller.register(each, zmq.POLLIN)

    async def connect(self) -> None:
        """Checks versions too. A plain connection comes first, as ZeroMQ does not say why one fails."""
        host, _, port = self.node.rpartition(":")
        try:
            self.address, self.own_address = await asyncio.to_thread(_try_route, host, int(port))
        except ConnectionRefusedError:
            raise self._lose(_NOT_LISTENING) from None
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise self._lose(with_permission_hint(f"cannot be reached: {cause}")) from None
        self._socket.connect(f"tcp://{self.address}:{port}")
        check_versions(self.name, (await self.ask(Handshake(versions()), Handshake)).versions)

    async def ask(self, request: Request, kind: type[T], seconds: float = SILENCE_SECONDS) -> T:
        if self.lost:
            raise self.lost
        began = time.perf_counter()
        # On a connection that has failed, sending never ends.
        sending = asyncio.ensure_future(self._socket.send(encode(request)))
        try:
            for _ in range(int(seconds / _TICK_SECONDS)):  # counts ticks, so our own stall blames no node
                while ready := dict(await self._poller.poll(int(_TICK_SECONDS * 1000))):
                    if self._socket in ready:
                        self.round_trip = time.perf_counter() - began
                        return self._read(await self._socket.recv(), kind)
                    self._note(parse_monitor_message(await self._monitor.recv_multipart())["event"])
        except asyncio.CancelledError:
            self._lose("was left while it answered")  # its reply would be taken for that of the next request
            raise
        finally:
            sending.cancel()
        raise self._lose(f"has not answered for {seconds:.0f} s")

    def _read(self, message: bytes, kind: type[T]) -> T:
        try:
            reply = decode_reply(message)
        except msgspec.DecodeError as error:
            raise SplitError(f"{self.name} sent a reply that cannot be read: {error}") from None
        if isinstance(reply, kind):
            return reply
        raise SplitError(f"{self.name}: {reply.cause if isinstance(reply, Refusal) else 'a wrong reply'}")

    def _note(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._greeted = True
        elif event == zmq.EVENT_CLOSED:
            raise self._lose(_NOT_LISTENING)
        elif self._greeted:
            raise self._lose("has dropped the connection")
        else:
            raise self._lose("refused the key: its node_key differs, or it is not an mlxd node")

    def _lose(self, what: str) -> NodeLost:
        self.lost = NodeLost(f"{self.name} {what}")
        return self.lost

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close()


def _try_route(host: str, port: int) -> tuple[str, str]:
    """Blocks. Returns the node's IPv4 address, and this Mac's on the way to it."""
    address = socket.gethostbyname(host)
    if address == "0.0.0.0":
        raise SplitError(f"the node {host}:{port}: in `nodes`, give that Mac's own address, and not 0.0.0.0")
    with socket.create_connection((address, port), SILENCE_SECONDS) as probe:
        return address, probe.getsockname()[0]


def with_permission_hint(failure: str) -> str:
    """No call tells whether macOS denied a connection (Apple's TN3179): that looks like a dead link."""
    if not mac.ON_MAC:
        return failure
    return (
        f"{failure}. If the Macs can ping each other, macOS is denying mlxd the Local Network permission. "
        "On each Mac, use `mlxd service install --system`, or allow Python in System Settings > Privacy & "
        "Security > Local Network"
    )
