"""The process that `child.py` starts."""

import os
import signal
import sys

import msgspec
from huggingface_hub.utils import disable_progress_bars

from ..home import Home
from . import LibraryError, hub
from .child import Done, Failed, Progress
from .stored import downloaded


def _say(report: Progress | Done | Failed) -> None:
    try:
        sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os._exit(1)  # the parent was killed, and an ordinary exit would wait for the download


def _run(action: str, name: str, budget: str = "0") -> Done:
    if action == "remove":
        repository = downloaded()[name]
        return Done(str(repository), hub.remove(repository, Home.find()))
    checkpoint = hub.pull(name, int(budget), action == "force", lambda *counts: _say(Progress(*counts)))
    return Done(str(checkpoint.folder), checkpoint.size)


signal.signal(signal.SIGINT, signal.SIG_DFL)
disable_progress_bars()
try:
    _say(_run(*sys.argv[1:]))
except LibraryError as error:
    _say(Failed(type(error).__name__, str(error)))
