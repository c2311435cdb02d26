"""The folder of cache entries. Its methods block, so they run on background threads.

Workers share the folder and its size limit with no lock: a file that vanishes is a miss.
"""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...protocol.cache_folder import ENTRY_SUFFIX, KEEP_FREE, LABEL_FILE
from ...protocol.commands import DiskCache
from . import entry_file
from .batch import Stored
from .index import Entry

log = logging.getLogger(__name__)

_TRIM_TO = 0.9  # of the limit, so that trimming is rare
_MAX_FILES = 50_000  # every header is read when a worker starts
_RECOUNT_SECONDS = 10  # other workers write here too
_ABANDONED_SECONDS = 600


class DiskTier:
    def __init__(self, settings: DiskCache, identity: str, model_folder: Path) -> None:
        self._root = Path(settings.folder)
        self._folder = self._root / identity
        self._max_bytes = settings.max_bytes
        self._identity = identity
        self._model_folder = model_folder
        self._bytes = self._files = 0
        self._recount_at = 0.0
        self._failing = False
        self._known: dict[str, Entry] = {}

    def _path(self, entry: Entry) -> Path:
        return self._folder / f"{entry.name}{ENTRY_SUFFIX}"

    def entries(self) -> Iterator[Entry]:
        for path in self._folder.glob(f"*{ENTRY_SUFFIX}"):
            try:
                self._known[path.stem] = entry = entry_file.describe(path, self._identity)
            except OSError:
                _delete(path)
            else:
                yield entry

    def read(self, entry: Entry) -> entry_file.Unpacked | None:
        try:
            return entry_file.read(self._path(entry), self._identity)
        except OSError:
            _delete(self._path(entry))
            return None

    def delete(self, entry: Entry) -> None:
        self._known.pop(entry.name, None)
        _delete(self._path(entry))

    def keep(self, entry: Entry) -> tuple[bool, list[Entry]]:
        """Write the entry, or mark its file as just used. Says if it is on disk, and what had to go."""
        with suppress(OSError):
            now = time.time_ns()  # the kernel's own clock is too coarse to keep an order
            os.utime(self._path(entry), ns=(now, now))
            return True, []
        stored: Stored | None = entry.stored
        if stored is None:
            return False, []
        trimmed: list[Entry] = []
        try:
            self._make_folder()
            if not self._make_room(entry.nbytes, trimmed):
                return False, trimmed
            entry_file.write(self._path(entry), self._identity, entry, stored)
        except OSError as error:
            if not self._failing:
                log.warning("the disk cache cannot be written: %s", error)
            self._failing = True
            return False, trimmed
        self._failing = False
        self._known[entry.name] = entry
        self._bytes, self._files = self._bytes + entry.nbytes, self._files + 1
        return True, trimmed

    def _make_folder(self) -> None:
        if not (label := self._folder / LABEL_FILE).exists():
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            label.touch(0o600)
            label.write_bytes(os.fsencode(self._model_folder))

    def _limit(self) -> int:
        disk = shutil.disk_usage(self._root)
        return min(self._max_bytes, self._bytes + disk.free - int(KEEP_FREE * disk.total))

    def _make_room(self, nbytes: int, trimmed: list[Entry]) -> bool:
        fits = self._bytes + nbytes <= self._limit() and self._files < _MAX_FILES
        if fits and time.monotonic() < self._recount_at:
            return True
        files = self._recount()
        limit = self._limit()
        if self._bytes + nbytes <= limit and self._files < _MAX_FILES:
            return True
        if nbytes > self._max_bytes:
            return False
        for _, size, path in sorted(files):
            if self._bytes + nbytes <= _TRIM_TO * limit and self._files < _TRIM_TO * _MAX_FILES:
                break
            _delete(path)
            self._bytes, self._files = self._bytes - size, self._files - 1
            if path.parent == self._folder and (entry := self._known.pop(path.stem, None)):
                trimmed.append(entry)
        return self._bytes + nbytes <= limit

    def _recount(self) -> list[tuple[int, int, Path]]:
        files = []
        for path in self._root.glob("*/*"):
            with suppress(OSError):
                status = path.stat()
                if path.suffix == ENTRY_SUFFIX:
                    files.append((status.st_mtime_ns, status.st_size, path))
                elif path.suffix == ".partial" and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
        self._bytes, self._files = sum(size for _, size, _ in files), len(files)
        self._recount_at = time.monotonic() + _RECOUNT_SECONDS
        return files


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
