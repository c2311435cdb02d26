"""The disk cache, which workers write and the command line reads: one subfolder per set of weights."""

import hashlib
import os
from pathlib import Path

FORMAT_VERSION = 1
ENTRY_SUFFIX = ".kv"
LABEL_FILE = "model.txt"  # holds the path of the weights


def keep_free(disk_bytes: int) -> int:
    """The cache stops growing once the disk has no more than this free."""
    return min(disk_bytes // 10, 10 * 10**9)


def probe_prefix(model_folder: Path) -> str:
    """Starts the names of a model's files in the folder of checks, so that they can be deleted with it."""
    return hashlib.sha256(os.fsencode(model_folder.resolve())).hexdigest()[:16]
