"""Decides when cached entries are written to the disk, and tracks the disk's jobs until they are reported.

A new entry is dirty: the disk lacks it. It stays so until someone asks for the write, as the next turn of a
conversation often replaces it first.
"""

from collections.abc import Iterable

from ...plan.ops import Delete, Plan, Read, Write
from .index import Entry


class WriteBehind:
    def __init__(self, has_disk: bool) -> None:
        self._has_disk = has_disk
        self._deferred: dict[Entry, float] = {}  # each unwritten entry and when it was made, oldest first
        self._jobs = 0

    @property
    def busy(self) -> bool:
        return self._jobs > 0

    def is_dirty(self, entry: Entry) -> bool:
        return entry.writing or entry in self._deferred

    def defer(self, entry: Entry, now: float) -> None:
        if self._has_disk and not entry.on_disk:
            self._deferred[entry] = now

    def skip(self, entries: Iterable[Entry]) -> None:
        """Give up the deferred writes of these entries."""
        for entry in entries:
            self._deferred.pop(entry, None)

    def write(self, plan: Plan, entries: Iterable[Entry]) -> None:
        """Start the deferred writes of these entries, in this order."""
        due = [entry for entry in entries if entry in self._deferred]
        for entry in due:
            del self._deferred[entry]
            entry.writing = True
        self.touch(plan, due)

    def write_older(self, plan: Plan, time: float) -> None:
        if self._deferred and next(iter(self._deferred.values())) < time:
            self.write(plan, [entry for entry, made in self._deferred.items() if made < time])

    def write_all(self, plan: Plan) -> None:
        """The newest go first, as a worker that is stopping may not get to the end."""
        self.write(plan, reversed(self._deferred))

    def touch(self, plan: Plan, entries: list[Entry]) -> None:
        """Emit a `Write`, which creates a missing file and only marks an existing one as just used."""
        if keys := [entry.key for entry in entries if entry.on_disk or entry.writing]:
            self._jobs += 1
            plan.append(Write(keys))

    def load(self, plan: Plan, entries: list[Entry]) -> None:
        for entry in entries:
            entry.loading = True
        self._jobs += 1
        plan.append(Read([entry.key for entry in entries]))

    def delete(self, plan: Plan, entry: Entry) -> None:
        plan.append(Delete(entry.key))
        entry.on_disk = False

    def end_job(self, was_read: bool, on_disk: dict[Entry, bool]) -> None:
        self._jobs -= 1
        for entry, present in on_disk.items():
            entry.on_disk = present
            if was_read:
                entry.loading = False
            else:
                entry.writing = False
