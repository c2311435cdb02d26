"""The worker's end of the socket to the daemon. Only the main thread touches the socket."""

import logging
import os
import queue
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

import zmq

from ...protocol.codec import decode_command, encode
from ...protocol.commands import Command
from ...protocol.errors import Fault, RequestError
from ...protocol.events import Failed, Report
from ...protocol.heap import release_if_large

T = TypeVar("T")
log = logging.getLogger(__name__)

_LINGER_MS = 1000  # long enough for a last `LoadFailed` to leave


class Link:
    def __init__(self, endpoint: str) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0
        self._socket.connect(endpoint)
        self._callbacks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.offloaded: set[Future[Any]] = set()  # work whose result the main thread has yet to take
        self._bell, self._ringer = os.pipe()
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._bell, zmq.POLLIN)

    def watch(self, socket: zmq.Socket) -> None:
        """Have `receive` return when this socket has a message too."""
        self._poller.register(socket, zmq.POLLIN)

    def send(self, report: Report) -> None:
        self._socket.send(encode(report))

    def receive(self, timeout: float) -> list[Command]:
        """Wait for commands or finished background work, and run the callbacks of that work."""
        ready = dict(self._poller.poll(int(timeout * 1000)))
        if self._bell in ready:
            os.read(self._bell, 4096)
            while not self._callbacks.empty():
                self._callbacks.get()()
        commands: list[Command] = []
        while self._socket in ready and self._socket.poll(0):
            commands.append(decode_command(message := self._socket.recv()))
            release_if_large(len(message))
        return commands

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Have the main thread run `callback`. Safe from any thread."""
        self._callbacks.put(callback)
        os.write(self._ringer, b"\0")

    def offload(self, pool: Executor, work: Callable[[], T], then: Callable[[Future[T]], None]) -> None:
        """Run `work` in `pool`, then hand its future to `then` on the main thread."""

        def finish() -> None:
            self.offloaded.remove(future)
            then(future)

        self.offloaded.add(future := pool.submit(work))
        future.add_done_callback(lambda _: self.call_soon(finish))

    def close(self) -> None:
        self._context.destroy(linger=_LINGER_MS)


def failure(request_id: int, error: BaseException) -> Failed:
    if isinstance(error, RequestError):
        return Failed(request_id, error.fault, error.message)
    # The error's own text may quote the prompt, so the log gets only its type and place.
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    place = f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}" if trace else "an unknown place"
    log.error("request %d failed: %s at %s", request_id, type(error).__name__, place)
    return Failed(request_id, Fault.INTERNAL, f"{type(error).__name__}: {error}")
