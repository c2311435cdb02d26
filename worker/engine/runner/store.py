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
_Finish = Callable[[], DiskReport]  # the part of a job that must run on the engine's thread


class Store:
    def __init__(self, disk: DiskTier | None, wake: Callable[[], None]) -> None:
        self.entries: dict[EntryKey, Stored] = {}
        self.reads = 0  # disk reads that are under way
        self._disk, self._wake = disk, wake
        self._writing: tuple[EntryKey, threading.Event] | None = None
        self._writer = ThreadPoolExecutor(1, "cache-writer")
        self._reader = ThreadPoolExecutor(1, "cache-reader")
        self._finished: queue.SimpleQueue[Future[_Finish]] = queue.SimpleQueue()

    def write(self, keys: list[EntryKey]) -> None:
        def work(disk: DiskTier) -> _Finish:
            # An entry is looked up just before it is written, so the job keeps no evicted entry in memory.
            present: dict[EntryKey, bool] = {}
            for key in keys:
                trimmed: list[EntryKey] = []
                self._writing = key, (done := threading.Event())
                try:
                    kept = disk.keep(key, self.entries.get(key), trimmed)
                finally:
                    done.set()
                present |= dict.fromkeys(trimmed, False) | {key: kept}
            return lambda: _report(False, present)

        self._start(self._writer, work)

    def read(self, keys: list[EntryKey]) -> None:
        def work(disk: DiskTier) -> _Finish:
            files = {key: disk.read(key) for key in keys}
            return lambda: arrive(files)

        def arrive(files: dict[EntryKey, entry_file.Unpacked | None]) -> DiskReport:
            self.reads -= 1
            present = {key: unpacked is not None for key, unpacked in files.items()}
            for key in keys:
                if unpacked := files.pop(key):
                    self.entries[key] = entry_file.assemble(unpacked)
            return _report(True, present)

        self.reads += 1
        self._start(self._reader, work)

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

    def _start(self, threads: ThreadPoolExecutor, work: Callable[[DiskTier], _Finish]) -> None:
        def done(future: Future[_Finish]) -> None:
            self._finished.put(future)
            self._wake()

        assert self._disk
        threads.submit(work, self._disk).add_done_callback(done)

    def take_reports(self) -> list[DiskReport]:
        return [self._finished.get().result()() for _ in range(self._finished.qsize())]

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()


def _report(was_read: bool, present: dict[EntryKey, bool]) -> DiskReport:
    return DiskReport(was_read, *([key for key in present if present[key] is each] for each in (True, False)))
