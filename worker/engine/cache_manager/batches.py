"""The caches of running sequences, which are allocated by batch.

A batch's caches are a rectangle of slots by capacity. Where memory is ample it has spare slots and capacity,
so that sequences join, leave and grow without a copy of the others. It gives them up when memory is short.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import count

from ...plan.budget import least_workspace
from ...plan.footprint import MAX_PASS_WIDTH, Footprint, capacity_for
from ...plan.ops import Free, Plan, Regroup, Restore
from ...plan.spans import position_shift
from ..sequence import Sequence
from .index import Match
from .ledger import Ledger, Tier

_SPARE_SLOTS = 0.25  # of the rows. Without spare slots, requests that come and go take 17% longer
_SPARE_CAPACITY = 0.125  # of the length. Growing by a share keeps the copying linear in a reply's length
_MOST_WASTE = 3  # a rectangle this many times too large shrinks. At 2, halving and doubling would alternate


@dataclass(eq=False)
class Batch:
    """Sequences that share passes, one in each row."""

    id: int
    sequences: list[Sequence]
    slots: int
    capacity: int  # tokens in each slot

    @property
    def context(self) -> int:
        return max([sequence.num_computed for sequence in self.sequences])

    @property
    def prefilling(self) -> bool:
        return any(sequence.num_uncomputed > 1 for sequence in self.sequences)

    @property
    def carried(self) -> int:
        """Only a sequence that is alone carries tokens."""
        return self.sequences[0].num_carried

    @property
    def outgrown(self) -> bool:
        return needed_capacity(self.sequences) > self.capacity


def needed_capacity(sequences: list[Sequence]) -> int:
    return capacity_for(max([len(sequence.tokens) for sequence in sequences]))


def roomy_capacity(sequences: list[Sequence]) -> int:
    needed, longest = needed_capacity(sequences), max(each.request.max_length for each in sequences)
    return max(needed, capacity_for(min(longest, int(needed * (1 + _SPARE_CAPACITY)) - MAX_PASS_WIDTH - 1)))


def image_bytes(sequences: Iterable[Sequence]) -> int:
    """What the largest of these sequences' remaining images needs. Only one is in memory at a time."""
    with_images = (sequence for sequence in sequences if sequence.request.images.spans)
    return max([each.request.images.nbytes(each.num_computed) for each in with_images], default=0)


class Batches:
    def __init__(self, footprint: Footprint, ledger: Ledger) -> None:
        self.all: list[Batch] = []
        self._footprint, self._ledger = footprint, ledger
        self._ids = count()

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for batch in self.all for sequence in batch.sequences]

    @property
    def least_workspace(self) -> int:
        """The workspace without which some batch could not go on."""
        shapes = {(batch.slots, batch.capacity) for batch in self.all}
        return max((least_workspace(self._footprint, *shape) for shape in shapes), default=0)

    def least_bytes(self, without: Collection[Sequence]) -> int:
        """What the other sequences need for their next step, with nothing spare."""
        staying = ([s for s in batch.sequences if s not in without] for batch in self.all)
        shapes = [(len(sequences), needed_capacity(sequences)) for sequences in staying if sequences]
        workspace = max((least_workspace(self._footprint, *shape) for shape in shapes), default=0)
        workspace += image_bytes(sequence for sequence in self.sequences if sequence not in without)
        return workspace + sum(rows * self._footprint.row_bytes(capacity) for rows, capacity in shapes)

    def _nbytes(self, batch: Batch) -> int:
        return batch.slots * self._footprint.row_bytes(batch.capacity)

    def restore(self, plan: Plan, sequence: Sequence, match: Match, capacity: int, move: bool) -> None:
        """Start a sequence in a batch of its own. The caller has made room."""
        batch = Batch(next(self._ids), [sequence], 1, capacity)
        spans, snapshot = [entry.key for entry in match.spans], match.snapshot and match.snapshot.key
        shift = position_shift(sequence.request.images.spans, match.length)
        plan.append(Restore(batch.id, match.length, capacity, spans, snapshot, move, shift))
        self._ledger.release(match.spans if move else [])
        self._ledger.charge(self._nbytes(batch))
        sequence.num_computed = sequence.num_draft_computed = match.length
        sequence.num_carried = 0
        self.all.append(batch)

    def free(self, plan: Plan, batch: Batch) -> None:
        if batch in self.all:  # unless a `Save` has moved its buffers into the prefix cache
            plan.append(Free(batch.id))
            self.forget(batch)

    def forget(self, batch: Batch) -> None:
        """Stop counting a batch that the plan takes apart."""
        self._ledger.charge(-self._nbytes(batch))
        self.all.remove(batch)

    def resize(self, plan: Plan, leaving: Collection[Sequence]) -> None:
        """Drop these rows, and give the others room for their next step. The caller knows that they fit."""
        resizing = []
        for batch in self.all:
            staying = [sequence for sequence in batch.sequences if sequence not in leaving]
            nbytes = len(staying) * self._footprint.row_bytes(needed_capacity(staying))
            resizing.append((nbytes - self._nbytes(batch), batch, staying))
        # One batch's spare slots must not take the memory that the next one needs to grow.
        spare = self._ledger.room >= 2 * (sum(max(0, more) for more, _, _ in resizing) + self.least_workspace)
        for _, batch, staying in sorted(resizing, key=lambda each: each[0]):  # those that shrink go first
            if not (spare and self._regroup(plan, [batch], staying, spare=True)):
                self._regroup(plan, [batch], staying, must=True)

    def trim(self, plan: Plan) -> None:
        """Give up all spare slots and capacity."""
        for batch in self.all:
            self._regroup(plan, [batch], batch.sequences, must=True)

    def merge(self, plan: Plan, batches: list[Batch], reach: int) -> Batch | None:
        sequences = [sequence for batch in batches for sequence in batch.sequences]
        roomy = None if reach else self._regroup(plan, batches, sequences, spare=True)
        return roomy or self._regroup(plan, batches, sequences, reach=reach)

    def _regroup(
        self,
        plan: Plan,
        parts: list[Batch],
        sequences: list[Sequence],
        spare: bool = False,
        reach: int = 0,
        must: bool = False,
    ) -> Batch | None:
        """Put the sequences in the largest of the parts. None if there is no room, unless it `must`."""
        host, footprint, ledger = max(parts, key=self._nbytes), self._footprint, self._ledger
        slots, capacity = len(sequences), max(needed_capacity(sequences), capacity_for(reach))
        if spare:
            slots, capacity = _with_spare(host, sequences, capacity)
        in_place = (slots, capacity) == (host.slots, host.capacity)
        if in_place and sequences == host.sequences:
            return host

        growth = slots * footprint.row_bytes(capacity) - sum(map(self._nbytes, parts))
        needed = max(0, growth) + max(self.least_workspace, least_workspace(footprint, slots, capacity))
        # Batches never split, so padding would keep its memory from any request that came later.
        if len(parts) > 1 and growth > 0 and not ledger.is_ample(growth):
            return None
        most = Tier.PINNED if len(parts) == 1 else Tier.CLEAN  # a merge can wait, and a lone batch cannot
        if must:
            ledger.make_room(plan, max(0, growth) + slots * footprint.layer_bytes(capacity), most)
        elif spare and not in_place:
            if not ledger.make_room_if_ample(plan, needed):
                return None
        elif needed > ledger.room or not ledger.make_room(plan, needed, most):
            return None

        ordered = _keeping_rows(host.sequences, sequences)
        moved = sum(old is not new for old, new in zip(host.sequences, ordered, strict=False))
        # In place, only the rows that move and the bounded layers are copied.
        attention = (moved if in_place else slots) * capacity * footprint.token_bytes
        copied = attention + len(ordered) * footprint.bounded_bytes(capacity)
        by_layer = not ledger.make_room_if_ample(plan, copied)
        sources = {s: (batch.id, row) for batch in parts for row, s in enumerate(batch.sequences)}
        plan.append(Regroup(host.id, [sources[s] for s in ordered], slots, capacity, by_layer))
        ledger.charge(growth)
        host.sequences, host.slots, host.capacity = ordered, slots, capacity
        self.all = [batch for batch in self.all if batch is host or batch not in parts]
        return host


def _with_spare(host: Batch, sequences: list[Sequence], capacity: int) -> tuple[int, int]:
    """The slots and capacity for these sequences where memory is ample: the host's own, if they will do."""
    rows = len(sequences)
    wasteful = host.slots * host.capacity > _MOST_WASTE * rows * capacity
    if rows <= host.slots and capacity <= host.capacity and not wasteful:
        return host.slots, host.capacity
    return rows + round(rows * _SPARE_SLOTS), roomy_capacity(sequences)


def _keeping_rows(before: list[Sequence], after: list[Sequence]) -> list[Sequence]:
    """`after`, ordered so that as few sequences as possible change their row."""
    staying = set(before[: len(after)]).intersection(after)
    others = (sequence for sequence in after if sequence not in staying)
    kept = [sequence if sequence in staying else next(others) for sequence in before[: len(after)]]
    return [*kept, *others]
