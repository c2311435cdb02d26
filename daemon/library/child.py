"""The command lines and reports of the child process that searches for, downloads or removes a model.

A download cannot be stopped within a process, but a child can be killed. It reports in lines of JSON.
"""

import sys
from typing import Any

import msgspec

from . import LibraryError, NotFound, Unsuitable

_ERRORS = {kind.__name__: kind for kind in (LibraryError, NotFound, Unsuitable)}


class DownloadProgress(msgspec.Struct, tag=True):
    name: str  # the model's, and then its drafter's
    completed: int
    total: int


class Done(msgspec.Struct, tag=True):
    folder: str
    size: int
    name: str = ""  # with the variant, if one was chosen
    notes: list[str] = []  # sentences for the user, on the variant, repairs and the drafter
    found: list[dict[str, Any]] = []  # by a search


class ErrorReport(msgspec.Struct, tag=True):
    kind: str
    message: str


def pull_command(name: str, budget: int, force: bool, drafter: bool = True) -> list[str]:
    return _command("force" if force else "pull", name, str(budget), "drafter" if drafter else "")


def remove_command(name: str) -> list[str]:
    return _command("remove", name)


def search_command(words: str, budget: int) -> list[str]:
    return _command("search", words, str(budget))


def sweep_command() -> list[str]:
    return _command("sweep")


def read_report(line: bytes) -> DownloadProgress | Done:
    """Raises the child's error. An empty line is the end of its output."""
    if not line:
        raise LibraryError("the process that talks to Hugging Face ended unexpectedly")
    report = msgspec.json.decode(line, type=DownloadProgress | Done | ErrorReport)
    if isinstance(report, ErrorReport):
        raise _ERRORS[report.kind](report.message)
    return report


def _command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", __name__.rpartition(".")[0], *arguments]
