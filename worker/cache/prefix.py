"""Cached prefixes in memory, backed by the disk.

Always true here:
- `nbytes` is the sum over the entries in memory and those being read into it.
- An entry is in the index as long as it is in memory or on disk.
- A block was used at least as recently as the blocks after it, so eviction shortens a prefix from its end.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from enum import IntEnum

from ..link import Link
from . import entry_file
from .batch import Stored
from .disk import DiskTier
from .index import ENTRY_OVERHEAD, Entry, Index, Kind

# Metal counts buffers as well as bytes, and refuses the 499,000th.
_MAX_ARRAYS = 200_000


class Loss(IntEnum):
    """What evicting an entry costs, and so the most that a caller is willing to pay."""

    NONE = 0
    UNWRITTEN = 1  # the disk will never have it
    HELD = 2  # a row is about to use it


def _loss(entry: Entry) -> Loss:
    return Loss.HELD if entry.holds else Loss.UNWRITTEN if entry.unwritten else Loss.NONE


class PrefixCache:
    def __init__(self, index: Index, disk: DiskTier | None, link: Link) -> None:
        self.index = index
        self.nbytes = 0
        self._resident: dict[Entry, int] = {}  # least recently used first, with the count of arrays
        self._arrays = 0
        self._disk, self._link = disk, link
        self._writer = ThreadPoolExecutor(1, "cache-writer")
        self._reader = ThreadPoolExecutor(1, "cache-reader")
        self._reading: set[Entry] = set()
        self._jobs = 0
        for entry in disk.entries() if disk else ():
            index.add(entry)

    @property
    def settled(self) -> bool:
        """No read or write is under way."""
        return not self._jobs

    @property
    def entries(self) -> list[Entry]:
        return list(self._resident)

    def put(self, entry: Entry, stored: Stored) -> None:
        """Give arrays to an entry that is new, or known only from the disk."""
        if self.index.find(entry.kind, entry.parent, entry.tokens) is not entry:
            for shorter in self.index.superseded_by(entry) if entry.kind is Kind.SPAN else ():
                self._forget(shorter)
            self.index.add(entry)
        arrays = [array for layer in stored for array in layer]
        entry.stored, entry.nbytes = stored, ENTRY_OVERHEAD + sum(array.nbytes for array in arrays)
        entry.unwritten = bool(self._disk) and not entry.on_disk
        self._resident[entry] = len(arrays)
        self.nbytes += entry.nbytes
        self._arrays += len(arrays)
        while self._arrays > _MAX_ARRAYS and (
            oldest := next((e for e in self._resident if not e.holds), None)
        ):
            self.release(oldest)

    def use(self, entries: list[Entry]) -> None:
        """Mark entries, deepest first, as just used, and see that the disk has them."""
        for entry in entries:
            if entry in self._resident:
                self._resident[entry] = self._resident.pop(entry)
        if disk := self._disk:
            # New ones go first and from the start, since a block is useless without those before it.
            for entry in reversed(entries):
                if entry.unwritten:
                    self._keep(disk, [entry])
            self._keep(disk, entries)

    def _keep(self, disk: DiskTier, entries: list[Entry]) -> None:
        def note(outcomes: Future[list[tuple[bool, list[Entry]]]]) -> None:
            self._jobs -= 1
            for entry, (written, trimmed) in zip(entries, outcomes.result(), strict=True):
                self._set_on_disk(entry, written)
                for gone in trimmed:
                    self._set_on_disk(gone, False)

        self._jobs += 1
        self._link.offload(self._writer, lambda: [disk.keep(entry) for entry in entries], note)

    def _set_on_disk(self, entry: Entry, on_disk: bool) -> None:
        entry.on_disk, entry.unwritten = on_disk, False
        if not on_disk and entry.stored is None:
            self.index.remove(entry)

    def release(self, entry: Entry) -> Stored:
        """Take an entry's arrays out of memory. The disk may still have them."""
        self._arrays -= self._resident.pop(entry)
        self.nbytes -= entry.nbytes
        stored, entry.stored = entry.stored, None
        if not entry.on_disk and not entry.unwritten:
            self.index.remove(entry)
        return stored

    def _forget(self, entry: Entry) -> None:
        if entry in self._resident:
            self.release(entry)
        self.index.remove(entry)
        if self._disk:
            self._writer.submit(self._disk.delete, entry)

    def shrink_to(self, nbytes: int, most: Loss = Loss.NONE) -> bool:
        """Evict down to this size. If that would cost more than `most`, do nothing."""
        if self.nbytes <= nbytes:
            return True
        entries = sorted((entry for entry in self._resident if _loss(entry) <= most), key=_loss)
        if most < Loss.HELD and self.nbytes - sum(entry.nbytes for entry in entries) > nbytes:
            return False
        for entry in entries:
            if self.nbytes <= nbytes:
                break
            self.release(entry)
        return self.nbytes <= nbytes

    def unread(self, entries: list[Entry]) -> list[Entry]:
        """Those that are neither in memory nor on their way there."""
        return [entry for entry in entries if entry.stored is None and entry not in self._reading]

    def fetch(self, entries: list[Entry], then: Callable[[], None]) -> None:
        """Read entries from the disk into memory. Those that cannot be read leave the index."""
        entries = self.unread(entries)  # reads end in order, so the others will have come before `then`
        disk, reserved = self._disk, sum(entry.nbytes for entry in entries)
        assert disk

        def arrive(results: Future[list[entry_file.Unpacked | None]]) -> None:
            self._jobs -= 1
            self.nbytes -= reserved
            self._reading.difference_update(entries)
            unpacked = results.result()
            for entry in reversed(entries):
                arrays = unpacked.pop()
                if arrays is None:
                    self._set_on_disk(entry, False)
                elif (
                    entry.stored is None and self.index.find(entry.kind, entry.parent, entry.tokens) is entry
                ):
                    self.put(entry, entry_file.assemble(arrays))
            self.use([entry for entry in entries if entry.stored is not None])
            then()

        self._jobs += 1
        self.nbytes += reserved
        self._reading.update(entries)
        self._link.offload(self._reader, lambda: [disk.read(entry) for entry in entries], arrive)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()


def hold(entries: Iterable[Entry], count: int = 1) -> None:
    for entry in entries:
        entry.holds += count


@contextmanager
def held(entries: list[Entry]) -> Iterator[None]:
    hold(entries)
    try:
        yield
    finally:
        hold(entries, -1)
