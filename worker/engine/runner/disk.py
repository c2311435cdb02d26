"""The folder of cache entries. Its methods block, so they run on background threads.

Workers share the folder and its size limit with no lock: a file that vanishes is a miss.
"""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ....protocol.cache_folder import ENTRY_SUFFIX, LABEL_FILE, keep_free
from ....protocol.commands import DiskCache
from ...model.kv.batch import Stored
from ...plan.ops import EntryKey
from . import entry_file

log = logging.getLogger(__name__)

_TRIM_TO = 0.9  # of the limit, so that trimming is rare
_MAX_FILES = 50_000  # every header is read when a worker starts
_RECOUNT_SECONDS = 10  # how often the folder is measured again, as other workers write to it too
_ABANDONED_SECONDS = 600  # no write takes this long, so an older partial file was left by a crash


class DiskTier:
    def __init__(self, settings: DiskCache, identity: str, model_folder: Path) -> None:
        self._root = Path(settings.folder)
        self._folder = self._root / identity
        self._max_bytes = settings.max_bytes
        self._identity = identity
        self._model_folder = model_folder
        self._bytes = self._files = self._high_water = 0
        self._recount_at = 0.0
        self._failing = self._short_of_space = False
        self._known: dict[str, EntryKey] = {}  # by name

    def _path(self, key: EntryKey) -> Path:
        return self._folder / f"{key.name}{ENTRY_SUFFIX}"

    def scan(self) -> dict[EntryKey, int]:
        """Read every file's header, and return each entry's size in memory. Damaged files are deleted."""
        found = {}
        for path in self._folder.glob(f"*{ENTRY_SUFFIX}"):
            with _deleting_if_bad(path):
                key, found[key] = entry_file.describe(path, self._identity)
                self._known[path.stem] = key
        return found

    def read(self, key: EntryKey) -> entry_file.Unpacked | None:
        with _deleting_if_bad(path := self._path(key)):
            return entry_file.read(path, self._identity)
        return None

    def delete(self, key: EntryKey) -> None:
        self._known.pop(key.name, None)
        _delete(self._path(key))

    def keep(self, key: EntryKey, stored: Stored | None, present: dict[EntryKey, bool]) -> bool:
        """Write the entry, or touch its file. Returns if it is on disk. Those it deletes go in `present`."""
        with suppress(OSError):
            now = time.time_ns()  # the kernel's own clock is too coarse to keep an order
            os.utime(self._path(key), ns=(now, now))
            return True
        if stored is None:
            return False
        nbytes = entry_file.entry_bytes(stored)
        try:
            self._make_folder()
            if not self._make_room(nbytes, present):
                return False
            entry_file.write(self._path(key), self._identity, key, stored)
        except OSError as error:
            if not self._failing:
                log.warning("the disk cache cannot be written: %s", error)
            self._failing = True
            return False
        self._failing = False
        self._known[key.name] = key
        self._bytes, self._files = self._bytes + nbytes, self._files + 1
        return True

    def _make_folder(self) -> None:
        if not (label := self._folder / LABEL_FILE).exists():
            self._model_folder.stat()  # a model that was deleted with its cache must not leave a new one
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            label.touch(0o600)
            label.write_bytes(os.fsencode(self._model_folder))

    def _update_limit(self) -> int:
        """On a disk that is nearly full, new entries replace old ones, and the cache keeps its size."""
        disk = shutil.disk_usage(self._root)
        spare = disk.free - keep_free(disk.total)
        if spare <= 0 and not self._short_of_space:
            log.warning(
                "the disk has only %.1f GB free, so the disk cache has stopped growing", disk.free / 1e9
            )
        self._short_of_space = spare <= 0
        self._high_water = max(self._high_water, self._bytes) if spare <= 0 else 0
        return min(self._max_bytes, max(self._high_water, self._bytes + spare))

    def _make_room(self, nbytes: int, present: dict[EntryKey, bool]) -> bool:
        fits = self._bytes + nbytes <= self._update_limit() and self._files < _MAX_FILES
        if fits and time.monotonic() < self._recount_at:
            return True
        files = self._recount()
        limit = self._update_limit()
        if self._bytes + nbytes <= limit and self._files < _MAX_FILES:
            return True
        if nbytes > _TRIM_TO * limit:
            return False
        for _, size, path in sorted(files):
            if self._bytes + nbytes <= _TRIM_TO * limit and self._files < _TRIM_TO * _MAX_FILES:
                break
            _delete(path)
            self._bytes, self._files = self._bytes - size, self._files - 1
            if path.parent == self._folder and (key := self._known.pop(path.stem, None)):
                present[key] = False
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


@contextmanager
def _deleting_if_bad(path: Path) -> Iterator[None]:
    """Any failure is a miss, but one that may pass, such as too many open files, does not cost the entry."""
    try:
        yield
    except entry_file.BadEntryError:
        _delete(path)
    except OSError:
        pass


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
