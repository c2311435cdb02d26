"""Counts every byte of a worker's memory before it is allocated, and evicts cached entries to make room.

Always true:
- Weights, live batches, cached entries and the next operation's workspace fit in `budget`. Nothing is set
  aside: cached entries fill what is free, and give way to whatever needs it.
- An entry is in the index as long as it is in memory, on disk, or on its way to either.
- A block was used at least as recently as the blocks after it, so eviction shortens a prefix from its end.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import chain, islice, takewhile

from ...plan.blocks import BLOCK
from ...plan.footprint import Footprint
from ...plan.ops import DiskReport, EntryKey, EntryKind, Evict, Plan
from .index import Entry, Index
from .write_behind import WriteBehind

_MAX_ARRAYS = 200_000  # Metal counts buffers as well as bytes, and refuses the 499,000th
_AMPLE_SHARE = 0.25  # of the memory left for prefixes, so that saving a copy never empties the cache
_IN_USE_SECONDS = 30  # a prefix this recent will likely be needed again, as most tools answer sooner
_IDLE_SECONDS = 300  # a conversation that has been quiet for this long is taken to have stopped
_SHRINK_SECONDS = 15  # the longest that a lower budget waits for the disk, as another model needs the memory


class Tier(IntEnum):
    """What evicting an entry costs, and so the most that a caller is willing to pay."""

    CLEAN = 0  # the disk has it, or is not meant to
    DIRTY = 1  # it is not written yet, so it would be lost
    PINNED = 2  # a sequence is about to use it


class Ledger:
    def __init__(self, footprint: Footprint, budget: int, on_disk: dict[EntryKey, int] | None) -> None:
        self.index, self.disk = Index(footprint.needs_snapshots), WriteBehind(on_disk is not None)
        for key, nbytes in (on_disk or {}).items():
            self.index.add(Entry(key, nbytes, on_disk=True))
        self.budget = budget  # what the worker keeps to now
        self.target = budget  # what it was last given. If that is lower, `approach_target` works towards it
        self.live = 0  # running sequences' batches, and the reservation for their images
        self.pins: dict[object, list[Entry]] = {}  # by holder: a sequence, or a call that is making room
        self.weights = footprint.weight_bytes
        self._max_entries = _MAX_ARRAYS // max(1, footprint.arrays)
        self._resident = OrderedDict[Entry, None]()  # least recently used first
        self._in_memory = self._loading = 0  # the bytes of those entries, and of the ones being read
        self._now = 0.0
        self._shrink_by: float | None = None

    @property
    def room(self) -> int:
        """What weights and live batches leave of the target. Nothing new starts or grows beyond it."""
        return self.target - self.weights - self.live

    @property
    def cached(self) -> int:
        return self._in_memory + self._loading

    @property
    def used(self) -> int:
        return self.weights + self.live + self.cached

    @property
    def pinned(self) -> int:
        """The part of `cached` that is pinned or being loaded."""
        return self._loading + sum(
            entry.nbytes for entry in set(chain(*self.pins.values())) if entry.in_memory
        )

    def is_ample(self, nbytes: int) -> bool:
        """Whether so much may go to something that only saves time."""
        return nbytes <= (self.room - self.pinned) * _AMPLE_SHARE

    def begin_step(self, plan: Plan, now: float) -> None:
        self._now = now
        self.disk.write_older(plan, now - _IDLE_SECONDS)

    def charge(self, nbytes: int) -> None:
        """Count live memory that the plan allocates or, if negative, frees."""
        self.live += nbytes

    def set_target(self, budget: int) -> None:
        if self.target == self.budget:  # or a second cut would put off the deadline of the first
            self._shrink_by = None
        self.target, self.budget = budget, max(budget, self.budget)

    def approach_target(self, plan: Plan, workspace: int) -> None:
        """Lower the budget to the target, once the disk has what that evicts. Live batches must fit it."""
        self._shrink_by = self._shrink_by or self._now + _SHRINK_SECONDS
        if not self.shrink_to(plan, self.room - workspace):
            self.disk.write_all(plan)
            if self.disk.busy and self._now < self._shrink_by:
                if not self.live:  # the pool lends at once what an idle worker does not use
                    self.budget = min(self.budget, self.used)
                return
            self.shrink_to(plan, self.room, Tier.PINNED)
        self.budget = self.target

    def make_room(self, plan: Plan, nbytes: int, most: Tier = Tier.CLEAN) -> bool:
        """Evict until so much is free. If that would cost more than `most`, evict nothing.

        The last resort, `Tier.PINNED`, evicts what it can even if that is not enough.
        """
        return self.shrink_to(plan, self.budget - self.weights - self.live - nbytes, most)

    def make_room_if_ample(self, plan: Plan, nbytes: int) -> bool:
        return self.is_ample(nbytes) and self.make_room(plan, nbytes)

    def make_room_for_prefetch(self, plan: Plan, nbytes: int) -> bool:
        """A prefetch may never be used, so it evicts only entries that are on disk or have long been idle."""
        idle = self._now - _IDLE_SECONDS
        cheap = (entry for entry in self._clean(self._resident) if entry.on_disk or entry.used_at < idle)
        victims, missing = _take(cheap, self.cached + nbytes - self.room)
        if not missing:
            self._evict(plan, victims)
        return not missing

    def shed(self, plan: Plan, share: float) -> None:
        """Evict a share of the entries that are not in use. Those in use would only be loaded again."""
        since = self._now - _IN_USE_SECONDS
        unused = [entry for entry in self._resident if not entry.pins and entry.used_at < since]
        victims, missing = _take(self._clean(unused), share * sum(entry.nbytes for entry in unused))
        self._evict(plan, victims)
        if missing:  # the rest can go once the disk has it
            self.disk.write(plan, unused)

    def shrink_to(self, plan: Plan, nbytes: int, most: Tier = Tier.CLEAN) -> bool:
        """Evict down to so many bytes: the cheapest tier first, and in each the least recently used."""
        if self.cached <= nbytes:
            return True
        if nbytes < self.pinned and most < Tier.PINNED:
            return False
        victims, missing = _take(self._clean(self._resident), self.cached - nbytes)
        # Dirty and pinned entries that were passed over. If the clean ones do not suffice, these go next.
        older = takewhile(lambda entry: missing or entry is not victims[-1], self._resident)
        spared = sorted((entry for entry in older if self._tier(entry) > Tier.CLEAN), key=self._tier)
        dearer, missing = _take((entry for entry in spared if self._tier(entry) <= most), missing)
        if not missing or most is Tier.PINNED:
            self._evict(plan, victims + dearer)
        # Write the dirty entries that were spared, so that the next eviction can take them at no cost.
        self.disk.write(plan, [entry for entry in spared if not entry.pins])
        return not missing

    def _tier(self, entry: Entry) -> Tier:
        if entry.pins:
            return Tier.PINNED
        return Tier.DIRTY if self.disk.is_dirty(entry) else Tier.CLEAN

    def _clean(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        return (entry for entry in entries if self._tier(entry) is Tier.CLEAN)

    def pin(self, holder: object, entries: list[Entry]) -> None:
        """Keep these entries in memory for the holder, in place of any that it had."""
        self.unpin(holder)
        self.pins[holder] = entries
        for entry in entries:
            entry.pins += 1

    def unpin(self, holder: object) -> list[Entry]:
        for entry in (entries := self.pins.pop(holder, [])):
            entry.pins -= 1
        return entries

    @contextmanager
    def pinning(self, entries: list[Entry]) -> Iterator[None]:
        self.pin(holder := object(), entries)
        yield
        self.unpin(holder)

    def add(self, plan: Plan, key: EntryKey, nbytes: int) -> Entry:
        """Count an entry that the plan makes. Only spans and snapshots go to the disk."""
        self._limit_entries(plan, 1)
        if not (entry := self.index.get(key)):
            if key.kind is EntryKind.SPAN:
                self._supersede(plan, key)
            self.index.add(entry := Entry(key, nbytes))
        if key.kind <= EntryKind.SNAPSHOT:
            self.disk.defer(entry, self._now)
        self._enter(entry)
        return entry

    def _supersede(self, plan: Plan, span: EntryKey) -> None:
        """Remove the partial blocks that a new span extends."""
        for entry in self.index.covered_by(span):
            if not (entry.pins or entry.busy):
                # A partial block is written late, so until the block is whole the disk keeps the shorter one.
                if entry.on_disk and span.num_tokens == BLOCK:
                    self.disk.delete(plan, entry)
                self._evict(plan, [entry] if entry.in_memory else [])
                self._drop_if_gone(entry)

    def _limit_entries(self, plan: Plan, new: int) -> None:
        if (excess := len(self._resident) + new - self._max_entries) > 0:
            self._evict(plan, list(islice((entry for entry in self._resident if not entry.pins), excess)))

    def _enter(self, entry: Entry) -> None:
        entry.in_memory, entry.used_at, self._resident[entry] = True, self._now, None
        self._in_memory += entry.nbytes

    def _evict(self, plan: Plan, entries: list[Entry]) -> None:
        if entries:
            plan.append(Evict([entry.key for entry in entries]))
            self.release(entries)

    def release(self, entries: list[Entry]) -> None:
        """Stop counting entries whose arrays the plan frees. The disk may still have them."""
        self.disk.skip(entries)
        for entry in entries:
            del self._resident[entry]
            entry.in_memory = False
            self._in_memory -= entry.nbytes
            self._drop_if_gone(entry)

    def _drop_if_gone(self, entry: Entry) -> None:
        if not (entry.in_memory or entry.on_disk or entry.busy) and self.index.get(entry.key) is entry:
            self.index.remove(entry)

    def touch(self, plan: Plan, entries: list[Entry]) -> None:
        """Mark entries as just used. Those that come first will be evicted first."""
        for entry in entries:
            if entry.in_memory:
                entry.used_at, self._resident[entry] = self._now, self._resident.pop(entry)
        self.disk.touch(plan, entries)

    def demote(self, entries: Iterable[Entry]) -> None:
        """Mark entries as the least recently used of all."""
        for entry in entries:
            if entry.in_memory:
                entry.used_at = 0.0
                self._resident.move_to_end(entry, last=False)

    def load(self, plan: Plan, entries: list[Entry]) -> None:
        """Bring entries from the disk into memory. The caller has made room."""
        self._limit_entries(plan, len(entries))
        self._loading += sum(entry.nbytes for entry in entries)
        self.disk.load(plan, entries)

    def record(self, report: DiskReport) -> None:
        keys = dict.fromkeys(report.present, True) | dict.fromkeys(report.absent, False)
        on_disk = {entry: present for key, present in keys.items() if (entry := self.index.get(key))}
        self.disk.end_job(report.was_read, on_disk)
        for entry, present in on_disk.items():
            if report.was_read:
                self._loading -= entry.nbytes
                if present:
                    self._enter(entry)
            self._drop_if_gone(entry)


def _take(entries: Iterable[Entry], nbytes: float) -> tuple[list[Entry], float]:
    """The first entries that add up to so many bytes, and the bytes that are missing if they run out."""
    taken, rest = [], iter(entries)
    while nbytes > 0 and (entry := next(rest, None)):
        taken.append(entry)
        nbytes -= entry.nbytes
    return taken, max(0, nbytes)
