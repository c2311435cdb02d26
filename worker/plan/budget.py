"""How much memory a sequence of some length needs, and so the context that a budget holds."""

from bisect import bisect_right

from .blocks import BLOCK
from .footprint import ENTRY_OVERHEAD, MIN_CHUNK, Footprint, capacity_for

SHORTEST_CONTEXT = 64  # tokens; a budget that holds less cannot serve even a greeting and its reply


def least_workspace(footprint: Footprint, slots: int, capacity: int) -> int:
    """What a batch needs beside its caches: for a step, for a small chunk, or to be resized by layer."""
    return max(
        footprint.pass_bytes(slots, 1, capacity),
        footprint.pass_bytes(1, MIN_CHUNK, capacity),
        slots * footprint.layer_bytes(capacity) + (capacity // BLOCK + 2) * ENTRY_OVERHEAD,
    )


def budget_for(footprint: Footprint, length: int) -> int:
    """The least budget that serves one sequence, and keeps the snapshot that its next turn resumes at."""
    capacity = capacity_for(length)
    snapshot = footprint.snapshot_bytes(length) if footprint.needs_snapshots else 0
    workspace = least_workspace(footprint, 1, capacity)
    return footprint.weight_bytes + footprint.row_bytes(capacity) + snapshot + workspace


def context_for(footprint: Footprint, budget: int, longest: int) -> int:
    return bisect_right(range(1, longest + 1), budget, key=lambda length: budget_for(footprint, length))


def check_usable(footprint: Footprint, budget: int) -> None:
    if budget < (least := budget_for(footprint, SHORTEST_CONTEXT)):
        raise ValueError(
            f"the memory budget of {budget / 1e6:,.1f} MB is too small: the weights take "
            f"{footprint.weight_bytes / 1e6:,.1f} MB, and with one short request the model needs "
            f"{least / 1e6:,.1f} MB"
        )
