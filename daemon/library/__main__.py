"""The process that `child.py` starts."""

import os
import signal
import sys

import msgspec
from huggingface_hub.utils import disable_progress_bars

from ..home import Home
from . import LibraryError, NotFound
from .child import Done, DownloadProgress, ErrorReport, sweep_command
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
        os.execv(sys.executable, sweep_command())


def _run(action: str, name: str, budget: str = "0", drafter: str = "") -> Done:
    if action == "remove":
        if not (stored := find_stored(name)):
            raise NotFound(f"{name} has been deleted already")
        return Done(str(stored.repository), remove(stored, Home.find()))
    if action == "search":
        found = search(name.replace(":", " ").split(), int(budget), _RESULTS)
        return Done("", 0, found=[vars(model) | {"verdict": model.verdict} for model in found])
    pulled = pull(name, int(budget), action == "force", _say)
    if drafter and (note := pull_drafter(name, pulled.checkpoint, int(budget), _say)):
        pulled.notes.append(note)
    return Done(str(pulled.checkpoint.folder), pulled.checkpoint.size, pulled.name, pulled.notes)


signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closed terminal ends the parent, which `_say` then notices
disable_progress_bars()
try:
    sweep_partial_files()
    if sys.argv[1] != "sweep":
        _say(_run(*sys.argv[1:]))
except LibraryError as error:
    _say(ErrorReport(type(error).__name__, str(error)))
