"""Which sequences share passes, and the size of their caches.

A batch's caches are a rectangle of slots by capacity. Where memory is ample it has spare slots and capacity,
so that sequences join, leave and grow without a copy of the others. It gives them up when memory is short.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import count

from ..plan.budget import least_workspace
from ..plan.footprint import MAX_PASS_WIDTH, capacity_for
from ..plan.ops import Draft, Free, Regroup, Restore
from ..plan.spans import position_shift
from ..plan.spec import ModelSpec
from .costs import CostModel
from .index import Match
from .ledger import Ledger, Parked, Tier
from .regression import Shape
from .sequence import Sequence

_SPARE_SLOTS = 0.25  # of the rows
_SPARE_CAPACITY = 0.125  # of the length
_MOST_WASTE = 3  # a rectangle this many times larger than its rows need is made anew
_WORTH_PARKING = 1024  # tokens; a shorter row is soon copied, and would displace a long one


@dataclass(eq=False)
class Batch:
    id: int
    sequences: list[Sequence]
    slots: int
    capacity: int
    clock: float = 0.0  # the device time that it has had, over its share
    plain_steps: int = 0  # in a row, since it last had drafts or waited for a chunk

    @property
    def context(self) -> int:
        return max([sequence.num_computed for sequence in self.sequences])

    @property
    def prefilling(self) -> bool:
        return any(sequence.num_uncomputed > 1 for sequence in self.sequences)

    @property
    def outgrown(self) -> bool:
        return needed_capacity(self.sequences) > self.capacity

    @property
    def draft_lag(self) -> int:
        return max([each.num_computed - each.num_draft_computed for each in self.sequences])


def needed_capacity(sequences: list[Sequence]) -> int:
    return capacity_for(max([len(sequence.tokens) for sequence in sequences]))


def roomy_capacity(sequences: list[Sequence]) -> int:
    needed, longest = needed_capacity(sequences), max(each.request.max_length for each in sequences)
    return max(needed, capacity_for(min(longest, int(needed * (1 + _SPARE_CAPACITY)) - MAX_PASS_WIDTH - 1)))


def image_bytes(sequences: Iterable[Sequence]) -> int:
    """What is set aside for these sequences' pictures, which take turns with it."""
    with_images = (sequence for sequence in sequences if sequence.request.images.spans)
    return max([each.request.images.nbytes(each.num_computed) for each in with_images], default=0)


class Batches:
    def __init__(self, spec: ModelSpec, ledger: Ledger, costs: CostModel) -> None:
        self.all: list[Batch] = []
        # The drafter with a cache of its own, which lies in each batch beside the model's.
        self.cached_drafter = next((each.name for each in spec.drafters if each.has_cache), None)
        self._footprint, self._can_batch = spec.footprint, spec.can_batch
        self._ledger, self._costs = ledger, costs
        self._ids = count()

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for batch in self.all for sequence in batch.sequences]

    def nbytes(self, batch: Batch) -> int:
        return batch.slots * self._footprint.row_bytes(batch.capacity)

    @property
    def reserve(self) -> int:
        """The workspace without which some batch could not go on."""
        shapes = {(batch.slots, batch.capacity) for batch in self.all}
        return max((least_workspace(self._footprint, *shape) for shape in shapes), default=0)

    def least_bytes(self, leaving: Collection[Sequence] = ()) -> int:
        """What the other sequences need for their next step, with nothing spare."""
        staying = ([s for s in batch.sequences if s not in leaving] for batch in self.all)
        shapes = [(len(sequences), needed_capacity(sequences)) for sequences in staying if sequences]
        workspace = max((least_workspace(self._footprint, *shape) for shape in shapes), default=0)
        workspace += image_bytes(sequence for sequence in self.sequences if sequence not in leaving)
        return workspace + sum(rows * self._footprint.row_bytes(capacity) for rows, capacity in shapes)

    def restore(self, sequence: Sequence, match: Match, move: bool, spare: bool = False) -> None:
        capacity = roomy_capacity([sequence]) if spare else needed_capacity([sequence])
        self._start(Batch(next(self._ids), [sequence], 1, capacity), match, move, in_place=False)

    def unpark(self, sequence: Sequence, match: Match, nbytes: int, make_room: Callable[[int], bool]) -> bool:
        """Start in the parked row, if it holds the match and `nbytes` of workspace can be found beside it."""
        ledger, needed = self._ledger, needed_capacity([sequence])
        if not (parked := ledger.parked) or not needed <= parked.capacity <= 2 * needed:
            return False
        if not 0 < match.length <= min(parked.length, sequence.blocks.common_length(parked.blocks)):
            return False
        ledger.parked = None  # or it would be the first to go
        if not make_room(parked.nbytes + max(nbytes, least_workspace(self._footprint, 1, parked.capacity))):
            ledger.parked = parked
            return False
        self._start(Batch(parked.batch, [sequence], 1, parked.capacity), match, move=False, in_place=True)
        return True

    def _start(self, batch: Batch, match: Match, move: bool, in_place: bool) -> None:
        (sequence,), snapshot = batch.sequences, match.snapshot and match.snapshot.key
        spans = [] if in_place else [entry.key for entry in match.spans]
        shift = position_shift(sequence.request.images.spans, match.length)
        self._ledger.plan.append(
            Restore(batch.id, match.length, batch.capacity, spans, snapshot, move, shift, in_place)
        )
        self._ledger.release(match.spans if move else [])
        self._ledger.live += self.nbytes(batch)
        sequence.num_computed = sequence.num_draft_computed = match.length
        self.all.append(batch)

    def free(self, batch: Batch, may_park: bool) -> None:
        """An agent's next turn would copy its whole conversation back, so a long row is parked instead."""
        ledger, sequence = self._ledger, batch.sequences[0]
        if may_park and batch.slots == 1 and _WORTH_PARKING <= sequence.num_computed <= len(sequence.tokens):
            ledger.free_parked()
            shape = sequence.num_computed, batch.capacity, self.nbytes(batch)
            ledger.parked = Parked(batch.id, sequence.blocks, *shape, ledger.now)
        else:
            ledger.plan.append(Free(batch.id))
        self.forget(batch)

    def forget(self, batch: Batch) -> None:
        """Stop counting a batch that the plan takes apart."""
        self._ledger.live -= self.nbytes(batch)
        self.all.remove(batch)

    def resize(self, batch: Batch, staying: list[Sequence], spare: bool) -> None:
        """Keep only these sequences, with room for their next step. The caller has seen that they fit."""
        if not (spare and self._regroup([batch], staying, spare=True)):
            self._regroup([batch], staying, spare=False, must=True)

    def trim(self) -> None:
        for batch in self.all:
            self.resize(batch, batch.sequences, spare=False)

    def merge(self, batches: list[Batch], reach: int = 0) -> Batch | None:
        """Join batches, if memory allows. `reach` is the end of their next pass, padding included."""
        sequences = [sequence for batch in batches for sequence in batch.sequences]
        roomy = None if reach else self._regroup(batches, sequences, spare=True)
        return roomy or self._regroup(batches, sequences, spare=False, reach=reach)

    def merge_decoding(self) -> list[Batch]:
        """Join batches of like length wherever reading the padding costs less than another pass would."""
        decoding = sorted((b for b in self.all if not b.prefilling), key=lambda batch: batch.context)
        runs: list[list[Batch]] = []
        so_far = Shape(0, 1, 0)
        for batch in decoding if self._can_batch else ():
            own = Shape(len(batch.sequences), 1, batch.context)
            merged = own._replace(rows=so_far.rows + own.rows)
            # Count the padding that the batch already has, or short rows would join it one at a time.
            mean = sum(sequence.num_computed for sequence in batch.sequences) // own.rows
            unpadded = own._replace(context=max(mean, so_far.context))
            if runs and self._costs.merge_saving(merged, so_far, unpadded) > 0:
                runs[-1].append(batch)
                so_far = merged
            else:
                runs.append([batch])
                so_far = own
        for run in runs:
            while len(run) > 1 and not self.merge(run):
                run.pop()
        return [batch for batch in decoding if batch in self.all]

    def _regroup(
        self, parts: list[Batch], sequences: list[Sequence], spare: bool, reach: int = 0, must: bool = False
    ) -> Batch | None:
        """Put the sequences in the largest of the parts. None if there is no room, unless it `must`."""
        host, footprint, ledger = max(parts, key=self.nbytes), self._footprint, self._ledger
        slots, capacity = len(sequences), max(needed_capacity(sequences), capacity_for(reach))
        if spare:
            slots, capacity = self._with_spare(host, sequences, capacity)
        in_place = (slots, capacity) == (host.slots, host.capacity)
        if in_place and sequences == host.sequences:
            return host

        row_bytes = footprint.row_bytes(capacity)
        growth = slots * row_bytes - sum(map(self.nbytes, parts))
        workspace = max(self.reserve, least_workspace(footprint, slots, capacity))
        # Batches never split, so padding would keep its memory from any request that came later.
        if len(parts) > 1 and growth > 0 and not ledger.is_ample(growth):
            return None
        if must:
            ledger.make_room(max(0, growth) + slots * footprint.layer_bytes(capacity), Tier.PINNED)
        elif spare and not in_place:
            if not ledger.make_room_if_ample(max(0, growth) + workspace):
                return None
        elif not ledger.make_room(max(0, growth) + workspace, Tier.PINNED if len(parts) == 1 else Tier.CLEAN):
            return None

        ordered = _keeping_rows(host.sequences, sequences)
        moved = sum(old is not new for old, new in zip(host.sequences, ordered, strict=False))
        # In place, only the rows that move and the bounded layers are copied.
        attention = (moved if in_place else slots) * capacity * footprint.token_bytes
        by_layer = not ledger.make_room_if_ample(attention + len(ordered) * footprint.bounded_bytes(capacity))
        sources = {s: (batch.id, row) for batch in parts for row, s in enumerate(batch.sequences)}
        ledger.plan.append(Regroup(host.id, [sources[s] for s in ordered], slots, capacity, by_layer))
        ledger.live += growth
        host.sequences, host.slots, host.capacity = ordered, slots, capacity
        host.clock = max(batch.clock for batch in parts)
        self.all = [batch for batch in self.all if batch is host or batch not in parts]
        return host

    def _with_spare(self, host: Batch, sequences: list[Sequence], capacity: int) -> tuple[int, int]:
        rows = len(sequences)
        wasteful = host.slots * host.capacity > _MOST_WASTE * rows * capacity
        if rows <= host.slots and capacity <= host.capacity and not wasteful:
            return host.slots, host.capacity
        return rows + round(rows * _SPARE_SLOTS), roomy_capacity(sequences)

    def catch_up(self, batch: Batch) -> None:
        """Have the drafter's cache read what the model's has."""
        while self.cached_drafter and (lag := batch.draft_lag):
            width = self.widest_pass(batch, min(lag, MAX_PASS_WIDTH))
            self.make_room_for_pass(batch, width)
            ends = [min(s.num_computed, s.num_draft_computed + width) for s in batch.sequences]
            self._ledger.plan.append(Draft(batch.id, self.cached_drafter, unread(batch, ends), 0, []))

    def widest_pass(self, batch: Batch, wanted: int) -> int:
        """How many tokens a row may have in a narrow pass, with no pinned prefix evicted for it."""
        available, rows = self._ledger.room - self._ledger.pinned, len(batch.sequences)
        while wanted > 1 and self._footprint.pass_bytes(rows, wanted, batch.capacity, True) > available:
            wanted = wanted * 2 // 3
        return wanted

    def make_room_for_pass(self, batch: Batch, width: int) -> None:
        nbytes = self._footprint.pass_bytes(len(batch.sequences), width, batch.capacity, width > 1)
        self._ledger.make_room(nbytes, Tier.PINNED)


def unread(batch: Batch, ends: list[int]) -> list[list[int]]:
    """Each row's tokens up to its end that the drafter's cache lacks. They now count as read."""
    tokens = []
    for sequence, end in zip(batch.sequences, ends, strict=True):
        tokens.append(sequence.tokens[sequence.num_draft_computed : end].tolist())
        sequence.num_draft_computed = end
    return tokens


def _keeping_rows(before: list[Sequence], after: list[Sequence]) -> list[Sequence]:
    """`after`, ordered so that as few sequences as possible change their row."""
    staying = set(before[: len(after)]).intersection(after)
    others = (sequence for sequence in after if sequence not in staying)
    kept = [sequence if sequence in staying else next(others) for sequence in before[: len(after)]]
    return [*kept, *others]
