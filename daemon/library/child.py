"""The command line and reports of the child process that searches for, downloads or removes a model.

A download cannot be stopped within a process, but a child can be killed. It reports in lines of JSON.
"""

import json
import sys
from typing import Any, Literal

import msgspec

from . import LibraryError, NotFound, Unsuitable

_ERRORS = {kind.__name__: kind for kind in (LibraryError, NotFound, Unsuitable)}


class DownloadProgress(msgspec.Struct, tag=True):
    name: str  # the model's, and then its drafter's
    completed: int
    total: int


class Done(msgspec.Struct, tag=True):
    folder: str = ""
    size: int = 0
    name: str = ""  # with the variant, if one was chosen
    notes: list[str] = []  # sentences for the user, on the variant, repairs and the drafter
    found: list[dict[str, Any]] = []  # by a search


class ErrorReport(msgspec.Struct, tag=True):
    kind: str
    message: str


def child_command(action: Literal["pull", "search", "remove", "sweep"], **arguments: object) -> list[str]:
    """`arguments` are those of the action's function in `__main__.py`."""
    return [sys.executable, "-P", "-m", str(__package__), action, json.dumps(arguments)]


def read_report(line: bytes) -> DownloadProgress | Done:
    """Raises the child's error. An empty line is the end of its output."""
    if not line:
        raise LibraryError("the process that talks to Hugging Face ended unexpectedly")
    report = msgspec.json.decode(line, type=DownloadProgress | Done | ErrorReport)
    if isinstance(report, ErrorReport):
        raise _ERRORS[report.kind](report.message)
    return report
