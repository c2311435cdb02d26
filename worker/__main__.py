"""`python -P -m mlxd.worker ENDPOINT`. The worker stops on SIGTERM, or when its standard input closes."""

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

from ..protocol.checkpoint import stamp_files
from ..protocol.codec import VERSION
from ..protocol.commands import Load
from ..protocol.events import Hello, LoadFailed, Ready
from .blas import load_fast_blas
from .link import Link
from .service import Service, serve

_ORPHAN_GRACE_SECONDS = 3  # time to finish writing the disk cache


def _exit_with_parent(stop: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    stop.set()
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)


def _start(load: Load, link: Link) -> Service:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns of PyTorch, which nothing here needs
    load_fast_blas()  # before anything imports MLX
    if load.kind == "generate":
        from .generation import GenerationService

        return GenerationService(load, link)
    from .retrieval.service import RetrievalService

    return RetrievalService(load, link)


def main(endpoint: str) -> int:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    stop = threading.Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the daemon decides
    threading.Thread(target=_exit_with_parent, args=(stop,), daemon=True).start()
    link = Link(endpoint)
    link.send(Hello(VERSION))
    while not (commands := link.receive(1)):
        pass
    load, *early = commands
    assert isinstance(load, Load)
    try:
        files = stamp_files(Path(load.folder))
        service = _start(load, link)
        if stamp_files(Path(load.folder)) != files:
            raise ValueError(f"the files in {load.folder} changed while they were read")
    except Exception as error:
        logging.exception("the model did not load")
        link.send(LoadFailed(str(error) or type(error).__name__))
        link.close()
        return 1
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    link.send(Ready(service.info, files))
    for command in early:
        service.handle(command)
    serve(service, link, stop.is_set)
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
