"""`python -P -m mlxd.worker ENDPOINT`. The worker stops on SIGTERM, or when its standard input closes."""

import gc
import importlib
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..protocol.checkpoint import stamp_checkpoint
from ..protocol.codec import VERSION, installed_version
from ..protocol.commands import Load
from ..protocol.events import Hello, LoadFailed, Ready
from ..protocol.heap import limit_thread_heaps
from .runtime.blas import load_fast_blas
from .runtime.link import Link
from .runtime.loop import Loop, Service

_ORPHAN_GRACE_SECONDS = 3  # time to finish writing the disk cache


def _exit_with_parent(stop: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    stop.set()
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)


def _import_ahead() -> None:
    """A spare worker does this long before it is given a model."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns of PyTorch, which nothing here needs
    load_fast_blas()  # before anything imports MLX
    gc.disable()  # imports make no garbage, and each collection would walk all that they have made
    with suppress(Exception):  # the load meets the same error, and reports it
        importlib.import_module(".services.generation", __package__)
    gc.freeze()
    gc.enable()


def _start(load: Load, link: Link) -> Service:
    if load.part and load.part.rank:
        from .distributed.rank import RankService

        return RankService(load, link)
    if load.kind == "generate":
        from .services.generation import GenerationService

        return GenerationService(load, link)
    if load.kind == "transcribe":
        from .services.transcription.service import TranscriptionService

        return TranscriptionService(load)
    from .services.retrieval.service import RetrievalService

    return RetrievalService(load, link)


def _cause(error: Exception, load: Load) -> str:
    """A disk can be unplugged at any point of a load, and each library words that differently."""
    if not Path(load.folder).is_dir():
        return f"the folder {load.folder} is missing"
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"{error.filename} is missing"
    return str(error) or type(error).__name__


def main(endpoint: str) -> int:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    stop = threading.Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the daemon decides
    limit_thread_heaps()
    threading.Thread(target=_exit_with_parent, args=(stop,), daemon=True).start()
    link = Link(endpoint)
    link.send(Hello(VERSION))
    _import_ahead()
    while not (commands := link.receive(60)):
        pass
    load, *early = commands
    assert isinstance(load, Load)
    if (version := installed_version()) != VERSION:
        link.send(Hello(version))
        link.close()
        return 1
    try:
        stamps = stamp_checkpoint(Path(load.folder))
        with stamps.unchanged():
            service = _start(load, link)
    except Exception as error:
        link.send(LoadFailed(_cause(error, load)))  # first, as a missing folder may be back in a moment
        logging.exception("the model did not load")
        link.close()
        return 1
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    link.send(Ready(service.info, stamps.version))
    for command in early:
        service.handle(command)
    loop = Loop(service, link)
    while not stop.is_set():
        loop.turn()
    service.close()
    link.close()
    return 0


if __name__ == "__main__":
    status = 1
    try:
        status = main(sys.argv[1])
    except Exception:
        logging.exception("the worker crashed")
    finally:
        os._exit(status)  # a thread that is still tokenizing must not keep the process alive
