"""The arrays of the prefix cache's entries, and their way to and from the disk.

The disk works on background threads. What they finish is reported with the next result.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ...model.kv.batch import Stored
from ...plan.ops import DiskReport, EntryKey
from . import entry_file
from .disk import DiskTier

_WRITER_SECONDS = 2  # the longest wait for one entry, so that a stalled disk does not stop the replies
_Job = tuple[DiskReport, dict[EntryKey, entry_file.Unpacked]]  # a job's report, and the files that it read


class Store:
    def __init__(self, disk: DiskTier | None, wake: Callable[[], None]) -> None:
        self.entries: dict[EntryKey, Stored] = {}
        self.reads = 0  # disk reads that are under way
        self._disk, self._wake = disk, wake
        self._writing: tuple[EntryKey, threading.Event] | None = None
        self._writer = ThreadPoolExecutor(1, "cache-writer")
        self._reader = ThreadPoolExecutor(1, "cache-reader")
        self._finished: queue.SimpleQueue[Future[_Job]] = queue.SimpleQueue()

    def write(self, keys: list[EntryKey]) -> None:
        self._writer.submit(self._write, keys).add_done_callback(self._finish)

    def read(self, keys: list[EntryKey]) -> None:
        self.reads += 1
        self._reader.submit(self._read, keys).add_done_callback(self._finish)

    def _write(self, keys: list[EntryKey]) -> _Job:
        assert self._disk
        present: dict[EntryKey, bool] = {}
        for key in keys:
            # An entry is looked up just before it is written, so the job keeps no evicted entry in memory.
            self._writing = key, (done := threading.Event())
            present[key] = self._disk.keep(key, self.entries.get(key), present)
            done.set()
        absent = [key for key in present if not present[key]]
        return DiskReport(False, [key for key in present if present[key]], absent), {}

    def _read(self, keys: list[EntryKey]) -> _Job:
        assert self._disk
        files = {key: file for key in keys if (file := self._disk.read(key)) is not None}
        return DiskReport(True, list(files), [key for key in keys if key not in files]), files

    def _finish(self, job: Future[_Job]) -> None:
        self._finished.put(job)
        self._wake()

    def drop(self, keys: list[EntryKey]) -> None:
        """Free those of these entries that are in memory."""
        for key in keys:
            self.entries.pop(key, None)
        # The writer holds its entry until it is done, and that memory is about to be used again.
        if (writing := self._writing) and writing[0] in keys:
            writing[1].wait(_WRITER_SECONDS)

    def delete(self, key: EntryKey) -> None:
        assert self._disk
        self._writer.submit(self._disk.delete, key)

    def take_reports(self) -> list[DiskReport]:
        """What was read becomes an entry here, as its arrays must be evaluated on the engine's thread."""
        jobs = [self._finished.get().result() for _ in range(self._finished.qsize())]
        for report, files in jobs:
            self.reads -= report.was_read
            self.entries |= {key: entry_file.assemble(files.pop(key)) for key in list(files)}
        return [report for report, _ in jobs]

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()
