"""A node from its start to its exit."""

import asyncio
import logging
import os
import socket

import msgspec
import zmq
import zmq.asyncio

from ...protocol.codec import encode
from ...protocol.curve import guard
from ..catalog.live import LiveConfig
from ..home import NODE_SCHEME, StartError
from ..lifetime import Lifetime, on_stop_signal
from ..split import SplitError
from ..split.key import shared_secret
from ..split.messages import MAX_MESSAGE_BYTES, Refusal, decode_request
from ..split.sameness import versions
from .node import Node

log = logging.getLogger(__name__)


async def run_node(host: str, port: int, live: LiveConfig, lifetime: Lifetime) -> None:
    versions()  # caches them now, before an upgrade can replace the code on disk
    secret, key = secret_or_refuse(live), live.config.node_key

    def follow_key() -> None:
        if live.config.node_key != key:  # the old one must stop working
            lifetime.give_up("node_key has changed, so the node must be started again")

    live.listeners.append(follow_key)
    on_stop_signal(lifetime.stopping.set)
    router = zmq.asyncio.Context().socket(zmq.ROUTER)
    authenticator = guard(router, secret, MAX_MESSAGE_BYTES)
    try:
        address, port = _listen(router, host, port)
        node = Node(live, address, lifetime.on_outdated)
        lifetime.announce(f"{NODE_SCHEME}{address}:{port}")
        log.info("a node at %s:%d, with %.1f GB for its parts", address, port, node.budget / 1e9)
        serving = asyncio.create_task(_serve_leaders(router, node, live, lifetime))
        await lifetime.stopping.wait()
        log.info("stopping")
        serving.cancel()
        await node.close()
    finally:
        router.close(linger=0)
        authenticator.stop()


def secret_or_refuse(live: LiveConfig) -> bytes:
    try:
        return shared_secret(live.config)
    except SplitError as error:
        raise StartError(f"{error}: here, {live.home.config}") from None


def _listen(router: zmq.asyncio.Socket, host: str, port: int) -> tuple[str, int]:
    try:
        address = socket.gethostbyname(host)
        router.bind(f"tcp://{address}:{port or '*'}")
    except (OSError, UnicodeError):
        raise StartError(f"cannot listen on {host!r}: MLX needs an IPv4 address, or a name of one") from None
    except zmq.ZMQError as error:
        raise StartError(f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}") from None
    return address, int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


async def _serve_leaders(
    router: zmq.asyncio.Socket, node: Node, live: LiveConfig, lifetime: Lifetime
) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(live.watch())
            tasks.create_task(node.watch())
            while True:
                connection, *frames = await router.recv_multipart()
                tasks.create_task(_answer(router, node, connection, frames[-1]))
                await asyncio.sleep(0)  # a message that is already queued is received without yielding
    except ExceptionGroup as errors:
        log.exception("the node failed")
        lifetime.give_up(f"the node failed: {errors.exceptions[0]!r}")


async def _answer(router: zmq.asyncio.Socket, node: Node, connection: bytes, message: bytes) -> None:
    try:
        reply = await node.answer(connection, decode_request(message))
    except (SplitError, msgspec.DecodeError) as error:
        log.warning("refused a leader: %s", error)
        reply = Refusal(str(error))
    await router.send_multipart([connection, encode(reply)])
