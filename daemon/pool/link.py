"""The daemon's end of the socket to one worker process."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import cast

import zmq

_MAX_PATH_BYTES = 103  # macOS's limit for a socket's path
_NAME_BYTES = len("/mlxd-12345678/link")
_MESSAGES_PER_TURN = 32  # so that a fast worker cannot starve the event loop
_SHORTEST_REST_SECONDS = 0.002


class Link:
    """Uses the plain socket and its descriptor, since a future per message costs more than the message."""

    def __init__(self, sockets: Path, on_message: Callable[[bytes], None]) -> None:
        fits = len(os.fsencode(sockets)) + _NAME_BYTES <= _MAX_PATH_BYTES
        self._folder = tempfile.mkdtemp(prefix="mlxd-", dir=sockets if fits else "/tmp")  # mode 0700
        self.endpoint = f"ipc://{self._folder}/link"
        self.rest_seconds = 0.0  # after a message, the next ones gather for this long
        self._resting: asyncio.TimerHandle | None = None
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._socket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = self._socket.linger = 0
        self._socket.bind(self.endpoint)
        self._descriptor = self._socket.fileno()
        self._loop.add_reader(self._descriptor, self._read)

    def send(self, message: bytes) -> None:
        try:
            self._socket.send(message, zmq.NOBLOCK)
        except zmq.Again:
            return  # the worker has died, which its supervisor is about to learn
        finally:
            self._loop.call_soon(self._read)  # the descriptor signals edges, and a send can swallow one

    def remove_address(self) -> None:
        """The connection outlives its file. Without the file nobody else can connect, and nothing is left."""
        shutil.rmtree(self._folder, ignore_errors=True)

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
        for count in range(_MESSAGES_PER_TURN):
            if not cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN:
                if count and self.rest_seconds >= _SHORTEST_REST_SECONDS:
                    self._loop.remove_reader(self._descriptor)
                    self._resting = self._loop.call_later(self.rest_seconds, self._listen)
                return
            self._on_message(socket.recv())
        self._loop.call_soon(self._read)

    def _listen(self) -> None:
        self._resting = None
        self._loop.add_reader(self._descriptor, self._read)
        self._read()
