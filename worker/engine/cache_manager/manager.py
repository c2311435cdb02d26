"""What the scheduler asks of memory.

A method that takes the step's `plan` may evict, and appends the cache operations that it has counted. No
other method emits any. Batches may be allocated, regrouped or freed only while no pass is open.
"""

from collections.abc import Collection
from enum import Enum, auto

from ...plan.blocks import BLOCK
from ...plan.budget import least_workspace
from ...plan.footprint import MIN_CHUNK, capacity_for
from ...plan.ops import EntryKey, Plan, Result
from ...plan.spec import ModelSpec
from ..sequence import Request, Sequence
from .batches import Batch, Batches, image_bytes
from .encoder_cache import EncoderCache
from .groups import needed_capacity, roomy_capacity
from .index import Match
from .ledger import Ledger, Tier
from .prefixes import WORTH_SHARING, Prefixes
from .workspace import Workspace

_FAIR_CHUNK = 256  # tokens; no sequence is let in that would squeeze chunks below this, where prefill is slow
_WANTED_CHUNK = 1024  # tokens; the pool is asked for room for such chunks, as wider ones gain little
_PRESSURE_SHARE = 0.25  # of the unused prefixes at a time, so that a brief warning does not empty the cache


class Allocation(Enum):
    DONE = auto()
    LOADING = auto()  # its prefix is on its way from the disk
    AWAITS_WRITES = auto()  # the disk is about to make entries clean, and so evictable
    NO_ROOM = auto()


class CacheManager:
    def __init__(
        self, spec: ModelSpec, budget: int, prefix_cache: bool, on_disk: dict[EntryKey, int] | None
    ) -> None:
        """`on_disk` gives the size of each entry that the disk has, or is None if there is no disk cache."""
        self._footprint = spec.footprint
        self.ledger = ledger = Ledger(spec.footprint, budget, on_disk)  # others read only its figures
        self._batches = batches = Batches(spec, ledger)
        self.images, self.workspace = EncoderCache(ledger), Workspace(spec.footprint, ledger, batches)
        self.caches_prefixes = prefix_cache and spec.can_save
        self._prefixes = (
            Prefixes(spec.footprint, spec.context, ledger, batches) if self.caches_prefixes else None
        )

    # Questions, which change nothing.

    @property
    def batches(self) -> list[Batch]:
        return self._batches.all

    @property
    def sequences(self) -> list[Sequence]:
        return self._batches.sequences

    @property
    def shrinking(self) -> bool:
        """Whether a lower budget has been set and not yet reached."""
        return self.ledger.target < self.ledger.budget

    def match(self, sequence: Sequence) -> Match:
        """The longest cached prefix. It leaves out the last token, which must be run for its logits."""
        return self.ledger.index.match(sequence.blocks, len(sequence.tokens) - 1)

    def fits(self, without: Collection[Sequence]) -> bool:
        """Whether the other running sequences can take their next step."""
        return self.ledger.weights + self._batches.least_bytes(without) <= self.ledger.target

    def demand(self, running: list[Sequence], waiting: list[tuple[Request, int]]) -> tuple[int, int]:
        """The least budget that preempts nobody or starts somebody, and a budget that runs everybody well.

        `waiting` has the request and the length of each sequence that could have a slot, in order.
        """
        footprint, weights = self._footprint, self.ledger.weights
        live = self._batches.least_bytes(set(self.sequences).difference(running))
        needed = min(live, self.ledger.target - weights)
        lengths = [length for _, length in waiting]
        if waiting and not live:
            capacity, images = capacity_for(lengths[0]), waiting[0][0].images.nbytes()
            needed = footprint.row_bytes(capacity) + least_workspace(footprint, 1, capacity) + images
        wanted = live + sum(footprint.row_bytes(capacity_for(length)) for length in lengths)
        wanted += max([0, *(request.images.nbytes() - self.images.reserved for request, _ in waiting)])
        if footprint.needs_snapshots:
            wanted += sum(map(footprint.snapshot_bytes, lengths + [len(each.tokens) for each in running]))
        if prompts := lengths + [len(each.tokens) for each in running if each.num_uncomputed > 1]:
            wanted += self.workspace.for_prompt(max(prompts), _WANTED_CHUNK)
        return weights + needed, weights + wanted

    # A sequence's life.

    def allocate(self, plan: Plan, sequence: Sequence, match: Match) -> Allocation:
        """Start the sequence in a batch of its own, with the match restored, or say what it waits for."""
        ledger = self.ledger
        if sequence.request.is_prefetch:
            return self._allocate_prefetch(plan, sequence, match)
        if ledger.room < self._bytes_to_start(sequence, match):
            self._batches.resize(plan, (), keep_spare=False)
        if ledger.room < (nbytes := self._bytes_to_start(sequence, match)):
            return Allocation.NO_ROOM
        with ledger.pinning(match.entries):
            if not all(entry.in_memory for entry in match.entries):
                if self._load(plan, sequence, match):
                    return Allocation.LOADING
            elif self._restore(plan, sequence, match, nbytes):
                return Allocation.DONE
        if ledger.disk.busy:
            return Allocation.AWAITS_WRITES
        if self.batches:
            return Allocation.NO_ROOM
        if ledger.pins:  # what was loaded for later sequences must not cost this one its prefix
            for holder in list(ledger.pins):
                ledger.unpin(holder)
            return self.allocate(plan, sequence, match)
        ledger.make_room(plan, nbytes, Tier.PINNED)  # nothing else will free memory, so it goes without a hit
        self._start(plan, sequence, Match(), needed_capacity([sequence]))
        return Allocation.DONE

    def _bytes_to_start(self, sequence: Sequence, match: Match) -> int:
        """Its row, its images, and the workspace that must be left once it runs."""
        running, capacity = self.sequences, needed_capacity([sequence])
        nbytes, workspace = self._footprint.row_bytes(capacity), least_workspace(self._footprint, 1, capacity)
        if for_images := sequence.request.images.nbytes(match.length):
            nbytes += max(0, for_images - image_bytes(running))
        if running:
            prompts = [(len(s.tokens), s.num_uncomputed) for s in running if s.num_uncomputed > 1]
            length, uncomputed = max([*prompts, (len(sequence.tokens), len(sequence.tokens) - match.length)])
            chunk = self.workspace.chunk_bytes(1, min(uncomputed, _FAIR_CHUNK), length)
            workspace = max(workspace, self._batches.least_workspace, chunk)
        return nbytes + workspace

    def _load(self, plan: Plan, sequence: Sequence, match: Match) -> bool:
        """Have the disk bring the match into memory. False if there is no room for it."""
        absent = [entry for entry in match.entries if not (entry.in_memory or entry.busy)]
        nbytes = sum(entry.nbytes for entry in absent) + self._batches.least_workspace
        if nbytes > self.ledger.room or not self.ledger.make_room(plan, nbytes):
            return False
        if absent:
            self.ledger.load(plan, absent)
        self.ledger.pin(sequence, match.entries)  # until it starts
        return True

    def _restore(self, plan: Plan, sequence: Sequence, match: Match, nbytes: int) -> bool:
        """Start from a match that is in memory. False if there is no room for the sequence."""
        ledger, row_bytes = self.ledger, self._footprint.row_bytes
        if move := not ledger.make_room(plan, nbytes):
            # There is no room for a copy, so the blocks move into the row, and come back when it leaves.
            more = nbytes - sum(entry.nbytes for entry in match.spans)
            if any(entry.writing for entry in match.spans) or not ledger.make_room(plan, more):
                return False
        # Without spare capacity, the whole row would be copied again a few tokens into the reply.
        needed, roomy = needed_capacity([sequence]), roomy_capacity([sequence])
        spare = not move and ledger.make_room_if_ample(plan, nbytes + row_bytes(roomy) - row_bytes(needed))
        self._start(plan, sequence, match, roomy if spare else needed, move)
        return True

    def _allocate_prefetch(self, plan: Plan, sequence: Sequence, match: Match) -> Allocation:
        """A prefetch starts only if it gains enough, and needs neither the disk nor the vision tower."""
        if not self._prefixes or len(sequence.tokens) - 1 - match.length < WORTH_SHARING:
            return Allocation.NO_ROOM
        if sequence.request.images.remaining(match.length) or not all(e.in_memory for e in match.entries):
            return Allocation.NO_ROOM
        capacity = needed_capacity([sequence])
        nbytes = self._footprint.row_bytes(capacity) + self._prefetch_bytes(sequence, match.length, MIN_CHUNK)
        with self.ledger.pinning(match.entries):
            if not self.ledger.make_room_for_prefetch(plan, nbytes):
                return Allocation.NO_ROOM
        self._start(plan, sequence, match, capacity)
        return Allocation.DONE

    def _prefetch_bytes(self, sequence: Sequence, cached: int, width: int) -> int:
        """The workspace of its chunks, and all that it will add to the prefix cache."""
        footprint, length = self._footprint, len(sequence.tokens) - 1
        starts = range(cached // BLOCK * BLOCK, length, BLOCK)
        spans = sum(footprint.span_bytes(min(BLOCK, length - start)) for start in starts)
        snapshot = footprint.snapshot_bytes(length) if footprint.needs_snapshots else 0
        return self.workspace.for_prompt(length + 1, width) + spans + snapshot

    def reserve_prefetch(self, plan: Plan, sequence: Sequence, width: int) -> bool:
        """Make room for a prefetch's next chunk, if that costs no prefix which is of more use."""
        nbytes = self._prefetch_bytes(sequence, sequence.usage.cached_tokens, width)
        return self.ledger.make_room_for_prefetch(plan, nbytes)

    def _start(self, plan: Plan, sequence: Sequence, match: Match, capacity: int, move: bool = False) -> None:
        self._batches.restore(plan, sequence, match, capacity, move)
        if self._prefixes:
            self._prefixes.start(plan, sequence, match)
        self.images.reserve(plan, self.sequences)

    def unpin_loaded(self, sequence: Sequence) -> None:
        """Unpin what the disk read for a waiting sequence, which no longer needs it."""
        self.ledger.unpin(sequence)

    def save_at(self, sequence: Sequence, length: int) -> None:
        """Have a running sequence's prefix cached when its prefill reaches this length."""
        sequence.save_points.add(length)

    def regroup(self, plan: Plan, batches: list[Batch], chunk_end: int = 0) -> Batch | None:
        """Join batches, if memory allows. Prompts get room up to `chunk_end`, padding included."""
        return self._batches.merge(plan, batches, chunk_end)

    def save(self, plan: Plan, batch: Batch, starts: list[int], width: int) -> None:
        """Cache the chunk that each row has just prefilled. A prefetch is saved only when it leaves."""
        # The next chunk is likely to be as wide as this one.
        workspace = self.workspace.chunk_bytes(len(starts), width, batch.context) if batch.prefilling else 0
        for row, (sequence, start) in enumerate(zip(batch.sequences, starts, strict=True)):
            if self._prefixes and not sequence.finished and not sequence.request.is_prefetch:
                self._prefixes.save_chunk(plan, batch, row, start, workspace)

    def free(self, plan: Plan, leaving: set[Sequence]) -> None:
        """Save these sequences and free their rows. The others get room for their next step."""
        for batch in list(self.batches):
            rows = [row for row, sequence in enumerate(batch.sequences) if sequence in leaving]
            emptied = len(rows) == len(batch.sequences)
            if self._prefixes:
                for row in rows:
                    self._prefixes.save_leaving(plan, batch, row, last=emptied and row == rows[-1])
            if emptied:
                self._batches.free(plan, batch)
        self.images.reserve(plan, [sequence for sequence in self.sequences if sequence not in leaving])
        self._batches.resize(plan, leaving)
        self.ledger.make_room(plan, 0, Tier.PINNED)
        if self.shrinking:
            self.ledger.approach_target(plan, self._batches.least_workspace)

    # The budget, the clock and the disk.

    def set_budget(self, budget: int) -> None:
        """A higher budget holds at once. A lower one is a target, which each `free` works towards."""
        self.ledger.set_target(budget)

    def begin_step(self, plan: Plan, now: float) -> None:
        self.ledger.begin_step(plan, now)

    def relieve_pressure(self, plan: Plan, critical: bool) -> None:
        if critical:
            self.ledger.shrink_to(plan, self.ledger.pinned, Tier.DIRTY)
        else:
            self.ledger.shed(plan, _PRESSURE_SHARE)

    def flush(self, plan: Plan) -> None:
        self.ledger.disk.write_all(plan)

    def record(self, result: Result) -> None:
        for report in result.disk:
            self.ledger.record(report)
        if result.encoded is not None:
            self.images.record(result)
