"""The process that `child.py` starts."""

import json
import os
import signal
import sys

import msgspec
from huggingface_hub.utils import disable_progress_bars

from ..home import Home
from . import LibraryError, NotFound
from .child import Done, DownloadProgress, ErrorReport, child_command
from .hub import search
from .pull import pull
from .pull_drafter import pull_drafter
from .remove import remove
from .stored import find_stored, sweep_partial_files

_RESULTS = 15


def _say(report: DownloadProgress | Done | ErrorReport) -> None:
    try:
        sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The parent was killed, so it cannot clean up. `exec` ends the download's threads and their locks.
        os.execv(sys.executable, child_command("sweep"))


def _pull(name: str, budget: int, force: bool, drafter: bool = True) -> Done:
    pulled = pull(name, budget, force, _say)
    if drafter and (note := pull_drafter(name, pulled.checkpoint, budget, _say)):
        pulled.notes.append(note)
    return Done(str(pulled.checkpoint.folder), pulled.checkpoint.size, pulled.name, pulled.notes)


def _search(words: str, budget: int) -> Done:
    found = search(words.replace(":", " ").split(), budget, _RESULTS)
    return Done(found=[vars(model) | {"verdict": model.verdict} for model in found])


def _remove(name: str) -> Done:
    if not (stored := find_stored(name)):
        raise NotFound(f"{name} has been deleted already")
    return Done(size=remove(stored, Home.find()))


signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closed terminal ends the parent, which `_say` then notices
disable_progress_bars()
try:
    sweep_partial_files()
    if action := {"pull": _pull, "search": _search, "remove": _remove}.get(sys.argv[1]):
        _say(action(**json.loads(sys.argv[2])))
except LibraryError as error:
    _say(ErrorReport(type(error).__name__, str(error)))
