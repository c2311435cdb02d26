"""A node from its start to its exit."""

import asyncio
import logging
import os
import signal
import socket
from typing import Any, TextIO

import msgspec
import uvloop
import zmq
import zmq.asyncio

from ...protocol.codec import encode
from ...protocol.curve import guard
from ..catalog.live import LiveConfig
from ..home import NODE_SCHEME, StartError
from ..server import claimed_home
from ..split import SplitError
from ..split.key import shared_secret
from ..split.messages import MAX_MESSAGE_BYTES, POLL_SECONDS, Refusal, decode_request
from ..split.sameness import versions
from .node import Node

log = logging.getLogger(__name__)


def run(host: str, port: int, flags: dict[str, Any]) -> None:
    """Serve leaders until SIGTERM or Ctrl-C. `flags` overrule the config's keys."""
    versions()  # caches them now, before an upgrade can replace the code on disk
    with claimed_home() as (home, lock_file):
        uvloop.run(_NodeDaemon(LiveConfig(home, {}, flags)).serve(host, port, lock_file))


def secret_or_refuse(live: LiveConfig) -> bytes:
    try:
        return shared_secret(live.config)
    except SplitError as error:
        raise StartError(f"{error}: here, {live.home.config}") from None


class _NodeDaemon:
    def __init__(self, live: LiveConfig) -> None:
        self._live, self._secret, self._key = live, secret_or_refuse(live), live.config.node_key
        self._stop = asyncio.Event()
        self._failure: str | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._socket = zmq.asyncio.Context().socket(zmq.ROUTER)
        self._socket.linger = 0
        live.listeners.append(self._follow_key)

    async def serve(self, host: str, port: int, lock_file: TextIO) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        authenticator = guard(self._socket, self._secret, MAX_MESSAGE_BYTES)
        try:
            address, port = self._listen(host, port)
            node = Node(self._live, address, self._on_outdated)
            lock_file.write(f"{NODE_SCHEME}{address}:{port}")
            lock_file.flush()
            log.info("a node at %s:%d, with %.1f GB for its parts", address, port, node.budget / 1e9)
            for work in (self._live.watch(), self._receive(node), self._tick(node)):
                self._start(work)
            await self._stop.wait()
            log.info("stopping")
            for task in self._tasks:
                task.cancel()
            await node.close()
        finally:
            self._socket.close()
            authenticator.stop()
        if self._failure:
            raise StartError(self._failure)

    def _listen(self, host: str, port: int) -> tuple[str, int]:
        try:
            address = socket.gethostbyname(host)
        except (OSError, UnicodeError):
            raise StartError(
                f"cannot listen on {host!r}: MLX needs an IPv4 address, or a name of one"
            ) from None
        try:
            self._socket.bind(f"tcp://{address}:{port or '*'}")
        except zmq.ZMQError as error:
            raise StartError(
                f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}"
            ) from None
        return address, int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _start(self, work: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("the node failed", exc_info=error)
            self._give_up(f"the node failed: {error!r}")

    async def _receive(self, node: Node) -> None:
        while True:
            connection, *frames = await self._socket.recv_multipart()
            self._start(self._answer(node, connection, frames[-1]))
            await asyncio.sleep(0)  # a message that is already queued is received without yielding

    async def _answer(self, node: Node, connection: bytes, message: bytes) -> None:
        try:
            reply = await node.answer(connection, decode_request(message))
        except (SplitError, msgspec.DecodeError) as error:
            log.warning("refused a leader: %s", error)
            reply = Refusal(str(error))
        await self._socket.send_multipart([connection, encode(reply)])

    async def _tick(self, node: Node) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            node.tick(POLL_SECONDS)

    def _follow_key(self) -> None:
        if self._live.config.node_key != self._key:  # the old one must stop working
            self._give_up("node_key has changed, so the node must be started again")

    def _on_outdated(self, cause: str) -> None:
        self._give_up(f"mlxd was upgraded while it ran ({cause}), and must be started again")

    def _give_up(self, failure: str) -> None:
        """launchd answers a failure by starting it afresh."""
        self._failure = self._failure or failure
        self._stop.set()
