"""The daemon's end of the socket to one worker process."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import zmq

_MAX_PATH_BYTES = 103  # macOS's limit for a socket's path
_NAME_BYTES = len("/mlxd-12345678/link")
_MESSAGES_PER_READ = 32  # so that a fast worker cannot starve the event loop
_DRAIN_TICKS, _DRAIN_TICK_SECONDS = 100, 0.05  # a limit, as a process's child may keep its connection open

# A write to a client costs many times what a token does. So when many streams run faster than a screen
# can show, their tokens gather for up to a frame and leave together.
_REST_SECONDS_PER_STREAM = 0.0005
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.002, 1 / 60


class WorkerLink:
    """Uses the plain socket and its descriptor, since a future per message costs more than the message."""

    def __init__(self, sockets: Path) -> None:
        sockets.mkdir(mode=0o700, parents=True, exist_ok=True)  # a cleaner may have removed it
        fits = len(os.fsencode(sockets)) + _NAME_BYTES <= _MAX_PATH_BYTES
        self._folder = tempfile.mkdtemp(prefix="mlxd-", dir=sockets if fits else "/tmp")  # mode 0700
        self.endpoint = f"ipc://{self._folder}/link"
        self._rest_seconds = 0.0  # after a message, the next ones gather for this long
        self._resting: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._socket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = self._socket.linger = 0
        self._socket.bind(self.endpoint)
        self._descriptor = self._socket.fileno()

    def listen(self, on_message: Callable[[bytes], None]) -> None:
        self._on_message = on_message
        self._resume()

    def send(self, message: bytes) -> None:
        with suppress(zmq.ZMQError):  # the worker has died, which its supervisor is about to learn
            self._socket.send(message, zmq.NOBLOCK)
        self._loop.call_soon(self._read)  # the descriptor signals edges, and a send can swallow one

    def pace(self, streams: int) -> None:
        self._rest_seconds = min(streams * _REST_SECONDS_PER_STREAM, _LONGEST_REST_SECONDS)

    def remove_address(self) -> None:
        """The connection outlives its file. Without the file nobody else can connect, and nothing is left."""
        shutil.rmtree(self._folder, ignore_errors=True)

    async def drain(self) -> None:
        """Waits until all that an exited process sent has been read. ZeroMQ's thread may lag behind."""
        for _ in range(_DRAIN_TICKS):
            self._read()
            if not self._socket.get(zmq.EVENTS):  # it is writable until ZeroMQ has seen the connection end
                return
            await asyncio.sleep(_DRAIN_TICK_SECONDS)

    def close(self) -> None:
        if self._resting:
            self._resting.cancel()
        self._loop.remove_reader(self._descriptor)
        self._socket.close()
        self.remove_address()

    def _read(self) -> None:
        socket = self._socket
        if socket.closed or self._resting:
            return
        for count in range(_MESSAGES_PER_READ):
            if not cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN:
                if count and self._rest_seconds >= _SHORTEST_REST_SECONDS:
                    self._loop.remove_reader(self._descriptor)
                    self._resting = self._loop.call_later(self._rest_seconds, self._resume)
                return
            self._on_message(socket.recv())
        self._loop.call_soon(self._read)

    def _resume(self) -> None:
        self._resting = None
        self._loop.add_reader(self._descriptor, self._read)
        self._read()
