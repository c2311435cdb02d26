"""How a batch's rows lie in memory: in groups of like length, each a rectangle of slots by capacity.

Where memory is ample a group has spare slots and capacity, so that sequences join, leave and grow without a
copy of the others. It gives them up when memory is short.
"""

from typing import NamedTuple

from ...plan.footprint import MAX_PASS_WIDTH, capacity_for
from ..sequence import Sequence

# Tokens. In a real model's layer this much padding is about 2 MB, which a Mac reads sooner than it
# launches another group's kernels. Rows that decode together keep their distance, so groups seldom change.
_MOST_PADDING = 512
_SPARE_SLOTS = 0.25  # of the rows. Without spare slots, each request that joins copies its group
_SPARE_CAPACITY = 0.125  # of the length. Growing by a share keeps the copying linear in a reply's length
_MOST_WASTE = 3  # a rectangle this many times too large shrinks. At 2, halving and doubling would alternate


class Group(NamedTuple):
    sequences: list[Sequence]
    slots: int
    capacity: int  # tokens in each slot


def needed_capacity(sequences: list[Sequence]) -> int:
    return capacity_for(max([len(sequence.tokens) for sequence in sequences]))


def roomy_capacity(sequences: list[Sequence]) -> int:
    needed, longest = needed_capacity(sequences), max(each.request.max_length for each in sequences)
    return max(needed, capacity_for(min(longest, int(needed * (1 + _SPARE_CAPACITY)) - MAX_PASS_WIDTH - 1)))


def tight_groups(sequences: list[Sequence], can_group: bool) -> list[Group]:
    """With nothing spare. Prompts are one group, as a chunk pads them all to one width."""
    together = not can_group or any(sequence.num_uncomputed > 1 for sequence in sequences)
    runs: list[list[Sequence]] = []
    for sequence in sorted(sequences, key=lambda each: -len(each.tokens)):
        if not runs or (not together and len(runs[-1][0].tokens) - len(sequence.tokens) > _MOST_PADDING):
            runs.append([])
        runs[-1].append(sequence)
    return [Group(run, len(run), needed_capacity(run)) for run in runs]


def lay_out(
    group: Group, old: list[Group], staying: set[Sequence], spare: bool
) -> tuple[Group, Group | None]:
    """Fit a tight group to the buffers that exist. Also returns any old group whose buffers it keeps."""
    members = set(group.sequences)
    # Buffers are written in place, so those that also hold another group's rows cannot be kept.
    own = (each for each in old if set() < staying.intersection(each.sequences) <= members)
    host = max(own, key=lambda each: each.slots * each.capacity, default=Group([], 0, 0))
    shape = _with_spare(host, group) if spare else group[1:]
    return Group(_keeping_rows(host.sequences, group.sequences), *shape), host if shape == host[1:] else None


def _with_spare(host: Group, group: Group) -> tuple[int, int]:
    """The slots and capacity for a group where memory is ample: the host's own, if they will do."""
    sequences, rows, capacity = group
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
