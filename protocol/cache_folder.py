"""The disk cache, which workers write and the command line reads: one subfolder per set of weights."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

FORMAT_VERSION = 1
ENTRY_SUFFIX = ".kv"
LABEL_FILE = "model.txt"  # holds the path of the weights


def keep_free(disk_bytes: int) -> int:
    """The cache stops growing once the disk has no more than this free."""
    return min(disk_bytes // 10, 10 * 10**9)


def labelled_model(subfolder: Path) -> str | None:
    """The folder of the weights that it is for. None if a worker has just deleted it."""
    with suppress(FileNotFoundError):
        return os.fsdecode((subfolder / LABEL_FILE).read_bytes()).removesuffix("\n")
    return None


def probe_prefix(model_folder: Path) -> str:
    """Starts the names of a model's files in the folder of checks, so that they can be deleted with it."""
    return hashlib.sha256(os.fsencode(model_folder.resolve())).hexdigest()[:16]


def write_warnings(checks_folder: Path, model_folder: Path, warnings: list[str]) -> None:
    """What a load found the model to go without, so that commands can say so without loading it."""
    file = _warnings_file(checks_folder, model_folder)
    with suppress(OSError):
        file.unlink(missing_ok=True)
        if warnings:
            checks_folder.mkdir(exist_ok=True)
            file.write_text(json.dumps(warnings), encoding="utf-8")


def read_warnings(checks_folder: Path, model_folder: Path) -> list[str]:
    with suppress(OSError, ValueError):
        return json.loads(_warnings_file(checks_folder, model_folder).read_bytes())
    return []


def _warnings_file(checks_folder: Path, model_folder: Path) -> Path:
    return checks_folder / f"{probe_prefix(model_folder)}-warnings.json"
