"""The caches of running sequences, which are allocated by batch."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import count
from operator import is_not

from ...plan.budget import least_workspace
from ...plan.footprint import capacity_for
from ...plan.ops import Free, Plan, Regroup, Restore, RowGroup
from ...plan.spans import position_shift
from ...plan.spec import ModelSpec
from ..sequence import Sequence
from .groups import Group, lay_out, needed_capacity, tight_groups
from .index import Match
from .ledger import Ledger, Tier


@dataclass(eq=False)
class Batch:
    """Sequences that share passes, one in each row."""

    id: int
    sequences: list[Sequence]
    groups: list[Group]  # the same sequences, in the same order

    @property
    def capacity(self) -> int:
        return max(group.capacity for group in self.groups)

    @property
    def context(self) -> int:
        """The mean of the rows, each padded to the longest in its group."""
        padded = (len(rows) * max([each.num_computed for each in rows]) for rows, _, _ in self.groups)
        return sum(padded) // len(self.sequences)

    @property
    def prefilling(self) -> bool:
        return any(sequence.num_uncomputed > 1 for sequence in self.sequences)

    @property
    def carried(self) -> int:
        """Only a sequence that is alone carries tokens."""
        return self.sequences[0].num_carried

    @property
    def outgrown(self) -> bool:
        return any(needed_capacity(group.sequences) > group.capacity for group in self.groups)


def image_bytes(sequences: Iterable[Sequence]) -> int:
    """What the largest of these sequences' remaining images needs. Only one is in memory at a time."""
    with_images = (sequence for sequence in sequences if sequence.request.images.spans)
    return max([each.request.images.nbytes(each.num_computed) for each in with_images], default=0)


class Batches:
    def __init__(self, spec: ModelSpec, ledger: Ledger) -> None:
        self.all: list[Batch] = []
        self._footprint, self._ledger = spec.footprint, ledger
        # Windows and recurrent state stop growing, so a model with only those has little padding to avoid.
        self._can_group = spec.can_group and spec.footprint.token_bytes > 0
        self._ids = count()

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for batch in self.all for sequence in batch.sequences]

    @property
    def least_workspace(self) -> int:
        """The workspace without which some batch could not go on."""
        return max((self._workspace(batch.groups) for batch in self.all), default=0)

    def least_bytes(self, without: Collection[Sequence]) -> int:
        """What the other sequences need for their next step, with nothing spare."""
        staying = ([s for s in batch.sequences if s not in without] for batch in self.all)
        layouts = [tight_groups(sequences, self._can_group) for sequences in staying]
        workspace = max(map(self._workspace, layouts), default=0)
        workspace += image_bytes(sequence for sequence in self.sequences if sequence not in without)
        return workspace + sum(map(self._nbytes, layouts))

    def _nbytes(self, groups: list[Group]) -> int:
        return sum(slots * self._footprint.row_bytes(capacity) for _, slots, capacity in groups)

    def _workspace(self, groups: list[Group]) -> int:
        return sum(least_workspace(self._footprint, slots, capacity) for _, slots, capacity in groups)

    def restore(self, plan: Plan, sequence: Sequence, match: Match, capacity: int, move: bool) -> None:
        """Start a sequence in a batch of its own. The caller has made room."""
        batch = Batch(next(self._ids), [sequence], [Group([sequence], 1, capacity)])
        spans, snapshot = [entry.key for entry in match.spans], match.snapshot and match.snapshot.key
        shift = position_shift(sequence.request.images.spans, match.length)
        plan.append(Restore(batch.id, match.length, capacity, spans, snapshot, move, shift))
        self._ledger.release(match.spans if move else [])
        self._ledger.charge(self._nbytes(batch.groups))
        sequence.num_computed = sequence.num_draft_computed = match.length
        sequence.num_carried = 0
        self.all.append(batch)

    def free(self, plan: Plan, batch: Batch) -> None:
        if batch in self.all:  # unless a `Save` has moved its buffers into the prefix cache
            plan.append(Free(batch.id))
            self.forget(batch)

    def forget(self, batch: Batch) -> None:
        """Stop counting a batch that the plan takes apart."""
        self._ledger.charge(-self._nbytes(batch.groups))
        self.all.remove(batch)

    def resize(self, plan: Plan, leaving: Collection[Sequence], keep_spare: bool = True) -> None:
        """Drop these rows, and give the others room for their next step. The caller knows that they fit."""
        resizing = []
        for batch in self.all:
            staying = [sequence for sequence in batch.sequences if sequence not in leaving]
            nbytes = self._nbytes(tight_groups(staying, self._can_group))
            resizing.append((nbytes - self._nbytes(batch.groups), batch, staying))
        # One batch's spare slots must not take the memory that the next one needs to grow.
        growth = sum(max(0, more) for more, _, _ in resizing)
        spare = keep_spare and self._ledger.room >= 2 * (growth + self.least_workspace)
        for _, batch, staying in sorted(resizing, key=lambda each: each[0]):  # those that shrink go first
            if not (spare and self._regroup(plan, [batch], staying, spare=True)):
                self._regroup(plan, [batch], staying, must=True)

    def merge(self, plan: Plan, batches: list[Batch], chunk_end: int) -> Batch | None:
        sequences = [sequence for batch in batches for sequence in batch.sequences]
        roomy = None if chunk_end else self._regroup(plan, batches, sequences, spare=True)
        return roomy or self._regroup(plan, batches, sequences, chunk_end=chunk_end)

    def _regroup(
        self,
        plan: Plan,
        parts: list[Batch],
        sequences: list[Sequence],
        spare: bool = False,
        chunk_end: int = 0,
        must: bool = False,
    ) -> Batch | None:
        """Put the sequences in the largest of the parts. None if there is no room, unless it `must`."""
        footprint, ledger, least = self._footprint, self._ledger, capacity_for(chunk_end)
        host = max(parts, key=lambda each: self._nbytes(each.groups))
        old, staying = [group for batch in parts for group in batch.groups], set(sequences)
        layouts = [
            lay_out(group._replace(capacity=max(group.capacity, least)), old, staying, spare)
            for group in tight_groups(sequences, self._can_group)
        ]
        groups = [group for group, _ in layouts]
        if groups == host.groups:
            return host

        growth = self._nbytes(groups) - self._nbytes(old)
        needed = max(0, growth) + max(self.least_workspace, self._workspace(groups))
        # Padding would keep its memory from any request that came later.
        if len(parts) > 1 and growth > 0 and not ledger.is_ample(growth):
            return None
        most = Tier.PINNED if len(parts) == 1 else Tier.CLEAN  # a merge can wait, and a lone batch cannot
        if must:
            layer = sum(slots * footprint.layer_bytes(capacity) for _, slots, capacity in groups)
            ledger.make_room(plan, max(0, growth) + layer, most)
        elif spare and not all(kept for _, kept in layouts):
            if not ledger.make_room_if_ample(plan, needed):
                return None
        elif needed > ledger.room or not ledger.make_room(plan, needed, most):
            return None

        sources = {s: (batch.id, row) for batch in parts for row, s in enumerate(batch.sequences)}
        planned, copied = [], 0
        for (rows, slots, capacity), kept in layouts:
            at = next(at for at, each in enumerate(rows) if each in kept.sequences) if kept else None
            planned.append(RowGroup([sources[each] for each in rows], slots, capacity, at))
            # In place, only the rows that move and the bounded layers are copied.
            moved = sum(map(is_not, kept.sequences, rows)) if kept else slots
            copied += moved * capacity * footprint.token_bytes + len(rows) * footprint.bounded_bytes(capacity)
        plan.append(Regroup(host.id, planned, by_layer=not ledger.make_room_if_ample(plan, copied)))
        ledger.charge(growth)
        host.sequences, host.groups = [each for group in groups for each in group.sequences], groups
        self.all = [batch for batch in self.all if batch is host or batch not in parts]
        return host
