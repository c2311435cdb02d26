"""Copies what a running row has computed into the prefix cache."""

from ..cache.index import BLOCK, ENTRY_OVERHEAD, Entry, Kind
from ..cache.prefix import Loss, PrefixCache, held, hold
from .group import Group
from .memory import Memory
from .row import Row


class Saver:
    def __init__(self, prefixes: PrefixCache, memory: Memory, enabled: bool) -> None:
        self.enabled = enabled
        self._prefixes = prefixes
        self._memory = memory

    def save_whole_blocks(self, group: Group) -> None:
        """During prefill, so that the disk keeps up and a crash loses little."""
        if self.enabled:
            self._prefixes.use(self._save_spans(group, 0, group.batch.lengths[0] // BLOCK * BLOCK, False))

    def save(self, group: Group, place: int, spent: bool = False) -> Entry | None:
        """Make the row's present length a point to resume at. Returns its snapshot, if it needs one.

        A `spent` group no longer counts as live, and gives up its arrays as they are copied.
        """
        length = group.batch.lengths[place]
        if not self.enabled or not 0 < length <= len(group.rows[place].tokens):
            return None  # a row that failed may have a token in its cache that it never recorded
        snapshots = self._save_snapshot(group, place, length, spent)
        with held(snapshots):
            spans = self._save_spans(group, place, length, spent)
        earlier = group.rows[place].snapshot
        self._prefixes.use([*snapshots, *([earlier] if earlier else []), *spans])
        return snapshots[0] if snapshots else None

    def _save_snapshot(self, group: Group, place: int, length: int, spent: bool) -> list[Entry]:
        footprint = self._memory.budget.footprint
        if not footprint.needs_snapshots:
            return []
        ((_, parent, tokens),) = group.rows[place].trail.blocks(length, first=(length - 1) // BLOCK)
        entry = self._prefixes.index.find(Kind.SNAPSHOT, parent, tokens) or Entry(
            Kind.SNAPSHOT, parent, tokens
        )
        if entry.stored is None:
            still_held = self._memory.group_bytes(len(group.rows), group.batch.capacity) if spent else 0
            nbytes = footprint.snapshot_bytes(length) + ENTRY_OVERHEAD + still_held
            # Blocks that wait for the disk can be copied again later, but this state is about to pass.
            if not self._memory.grant(nbytes, Loss.NONE if group.rows[place].generated else Loss.UNWRITTEN):
                return []
            self._prefixes.put(entry, group.batch.snapshot(place))
        return [entry]

    def _save_spans(self, group: Group, place: int, length: int, spent: bool) -> list[Entry]:
        """Save as many blocks as fit, from the start. Returns the row's entries, deepest first."""
        footprint, index = self._memory.budget.footprint, self._prefixes.index
        path: list[Entry] = []
        missing: list[tuple[Entry, tuple[int, int]]] = []
        for start, parent, tokens in group.rows[place].trail.blocks(length):
            entry = index.find(Kind.SPAN, parent, tokens) or Entry(Kind.SPAN, parent, tokens)
            path.append(entry)
            # A block that is safe on disk comes back to memory only when the row leaves.
            if entry.stored is None and entry.tokens == tokens and (spent or not entry.on_disk):
                missing.append((entry, (start, min(start + BLOCK, length))))
        one_layer = group.batch.capacity * footprint.largest_layer_token_bytes if spent else 0
        with held([entry for entry in path if spent or not entry.on_disk]):
            while missing:
                sizes = [
                    (end - start) * footprint.token_bytes + ENTRY_OVERHEAD for _, (start, end) in missing
                ]
                if self._memory.grant(sum(sizes) + one_layer):
                    break
                del missing[len(missing) * 3 // 4 :]
        spans = group.batch.export(place, [tokens for _, tokens in missing], consume=spent) if missing else []
        for (entry, _), stored in zip(missing, spans, strict=True):
            self._prefixes.put(entry, stored)
        return [entry for entry in reversed(path) if entry.stored is not None or entry.on_disk]


def hold_snapshot(row: Row, snapshot: Entry | None) -> None:
    """Keep from eviction the snapshot that the row's next turn will resume at. It cannot be made again."""
    hold([row.snapshot] if row.snapshot else [], -1)
    row.snapshot = snapshot
    hold([snapshot] if snapshot else [])
