"""Chooses what of a running sequence is copied into the prefix cache, and when that goes to the disk.

Whole blocks are written at once. Snapshots are large and partial blocks soon grow, and in a conversation the
next turn replaces both. So they are written only when the conversation stops, when memory needs their room,
when the worker exits, or when enough tokens have passed to pay for one.

A running sequence pins its latest snapshot for the next turn, as that state cannot be made again.
"""

from collections.abc import Collection

from ...plan.blocks import BLOCK
from ...plan.footprint import ENTRY_OVERHEAD, Footprint
from ...plan.ops import EntryKey, Plan, Save
from ..sequence import Sequence
from .batches import Batch, Batches
from .index import Entry, Match
from .ledger import Ledger, Tier

WORTH_SHARING = 24  # tokens; fewer cost less to compute again than a pass that stops at them
_NEAR_THE_END = 32  # tokens; a regenerate computes so few again in one narrow pass, and needs no snapshot
_ABOUT_TO_END = 4  # tokens; a reply this short is saved together with its prompt, in one copy at its end
_SNAPSHOT_SHARE = 4  # snapshots along a long prompt add about a quarter to its size
# Tokens between those snapshots. Each ends a chunk, and a prompt that branches off loses up to an interval.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 1024, 16384
_WRITE_SHARE = 2  # snapshots add about a half to what a conversation writes
_MOST_UNWRITTEN = 8192  # tokens past the last snapshot on disk, which is the most that a crash loses

_Missing = list[tuple[int, EntryKey]]  # spans that the cache lacks, each with its first token's position


class Prefixes:
    def __init__(self, footprint: Footprint, context: int, ledger: Ledger, batches: Batches) -> None:
        self._footprint, self._ledger, self._batches = footprint, ledger, batches
        snapshot, token = footprint.snapshot_bytes(context), footprint.token_bytes
        interval = _SNAPSHOT_SHARE * snapshot // max(1, token)
        self._interval = min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        per_token = max(1, token + footprint.window_token_bytes)
        self._write_interval = min(_WRITE_SHARE * snapshot // per_token, _MOST_UNWRITTEN)

    def start(self, plan: Plan, sequence: Sequence, match: Match) -> None:
        """Choose where a sequence's prefill will stop for a snapshot."""
        self._ledger.touch(plan, match.entries)
        self._pin(sequence, snapshot := match.snapshot, match.length)
        if not self._footprint.needs_snapshots:
            return  # any prefix can be restored
        if sequence.request.is_prefetch:  # its snapshot will replace the one at the end of the reply
            self._outdate(set(snapshot.same_turn) - {snapshot} if snapshot else [])
            return
        last = sequence.usage.prompt_tokens - 1
        lengths = {min(boundary, last) for boundary in sequence.request.boundaries}
        if max(lengths, default=0) <= last - _NEAR_THE_END:
            lengths.add(last)  # for a regenerate
        if match.shared >= match.length + WORTH_SHARING:
            lengths.add(match.shared)  # where one prompt branched off, another may
        sequence.save_points |= lengths

    def save_chunk(self, plan: Plan, batch: Batch, row: int, start: int, workspace: int) -> None:
        """Save as prefill goes, so that sequences with the same prefix can start and the disk keeps up.

        Blocks leave `workspace` free, or the next chunk would evict them before they are written.
        """
        sequence = batch.sequences[row]
        length = sequence.num_computed
        wanted = any(start < at <= length for at in sequence.save_points)
        if not self._footprint.needs_snapshots:
            wanted = wanted or (sequence.num_uncomputed <= 1 and sequence.remaining > _ABOUT_TO_END)
        elif wanted := wanted or length >= self._next_after(sequence.snapshot_at, self._interval):
            self._take_snapshot(plan, batch, row)
        if wanted or length // BLOCK > start // BLOCK:
            end = length if wanted else length // BLOCK * BLOCK
            path, missing = self._find_spans(sequence, end, leaving=False)
            with self._ledger.pinning([entry for entry in path if not entry.on_disk]):
                fitting = self._make_room(plan, missing, workspace)
            self._save(plan, Save(batch.id, row, fitting, None, move=False), length)
            if wanted:
                self._settle(plan, sequence, end, self._ledger.pins[sequence])

    def _take_snapshot(self, plan: Plan, batch: Batch, row: int) -> None:
        sequence, ledger = batch.sequences[row], self._ledger
        length, earlier = sequence.num_computed, ledger.unpin(sequence)
        key = sequence.blocks.snapshot(length)
        if _lacks(ledger.index.get(key)):
            # Dirty blocks can be copied again later, but the next chunk overwrites this state.
            if not ledger.make_room(plan, self._footprint.snapshot_bytes(length), Tier.DIRTY):
                ledger.pin(sequence, earlier)
                return
            self._save(plan, Save(batch.id, row, [], key, move=False), length)
        self._pin(sequence, ledger.index.get(key), length)
        for snapshot in earlier:
            self._outdate(snapshot.same_turn)

    def _outdate(self, snapshots: Collection[Entry]) -> None:
        """The conversation has gone past these snapshots, so only an edit of it would use them."""
        self._ledger.disk.skip(snapshots)
        if self._footprint.opaque:  # each is a whole cache, so a few turns would push out other conversations
            self._ledger.demote(snapshots)

    def save_leaving(self, plan: Plan, batch: Batch, row: int, last: bool) -> None:
        """Save a sequence that ends or is preempted. The `last` of a batch may move its buffers instead."""
        sequence = batch.sequences[row]
        # A failed sequence's overlapped pass may have gone past its tokens.
        if 0 < sequence.num_computed <= len(sequence.tokens) and not sequence.overflowed:
            self._save_whole(plan, batch, row, may_move=last)
        self._ledger.unpin(sequence)

    def _save_whole(self, plan: Plan, batch: Batch, row: int, may_move: bool) -> None:
        sequence, ledger, footprint = batch.sequences[row], self._ledger, self._footprint
        length, before = sequence.num_computed, ledger.pins[sequence]
        path, missing = self._find_spans(sequence, length, leaving=True)
        worth = footprint.needs_snapshots and length - sequence.snapshot_at >= WORTH_SHARING
        key = sequence.blocks.snapshot(length) if worth else None
        snapshot = key if key and _lacks(ledger.index.get(key)) else None
        extra, spare = footprint.snapshot_bytes(length) if snapshot else 0, 0
        with ledger.pinning(path):
            if move := may_move and not ledger.make_room_if_ample(plan, self._nbytes(missing) + extra):
                # A move copies one layer at a time, and frees each before the next.
                layer = footprint.layer_bytes(batch.capacity)
                ledger.make_room(plan, layer, Tier.DIRTY)
                self._batches.forget(batch)
                spare = max(0, layer - ENTRY_OVERHEAD * len(missing))
            fitting = self._make_room(plan, missing, spare)
            if fitting != missing or not ledger.make_room(plan, self._nbytes(missing) + spare + extra):
                snapshot = None
        self._save(plan, Save(batch.id, row, fitting, snapshot, move), length)
        after = [entry] if key and (entry := ledger.index.get(key)) else []
        for each in before + after:
            each.same_turn = (*before, *after)
        ledger.touch(plan, before)
        self._settle(plan, sequence, length, after)

    def _find_spans(self, sequence: Sequence, length: int, leaving: bool) -> tuple[list[Entry], _Missing]:
        """The sequence's blocks that the cache has, and those to copy."""
        path, missing = [], []
        for start, key in sequence.blocks.spans(length):
            if entry := self._ledger.index.covering(key):
                path.append(entry)
            # A block that is safe on disk comes back to memory only when its sequence leaves.
            if not entry or (entry.key == key and _lacks(entry) and (leaving or not entry.on_disk)):
                missing.append((start, key))
        return path, missing

    def _nbytes(self, spans: _Missing) -> int:
        return sum(self._footprint.span_bytes(key.num_tokens) for _, key in spans)

    def _make_room(self, plan: Plan, spans: _Missing, spare: int) -> _Missing:
        """Returns as many of the first spans as fit beside `spare`, to within an eighth."""
        while spans and not self._ledger.make_room(plan, self._nbytes(spans) + spare):
            spans = spans[: len(spans) * 7 // 8]
        return spans

    def _save(self, plan: Plan, save: Save, length: int) -> None:
        ledger, footprint = self._ledger, self._footprint
        if save.spans or save.snapshot or save.move:
            plan.append(save)
        if save.snapshot:
            ledger.add(plan, save.snapshot, footprint.snapshot_bytes(length))
        entries = [ledger.add(plan, key, footprint.span_bytes(key.num_tokens)) for _, key in save.spans]
        ledger.disk.write(plan, [entry for entry in entries if entry.key.num_tokens == BLOCK])

    def _settle(self, plan: Plan, sequence: Sequence, length: int, latest: list[Entry]) -> None:
        """Mark a sequence's prefix as just used, and write its `latest` snapshot if that is due."""
        ledger = self._ledger
        path, _ = self._find_spans(sequence, length, leaving=False)
        if latest:
            snapshots = ledger.index.snapshots(sequence.blocks, length)
            written = next((at for at, entry in snapshots if entry.on_disk or entry.writing), 0)
            if length >= self._next_after(written, self._write_interval):
                ledger.disk.write(plan, path + latest)
        ledger.touch(plan, [*latest, *reversed(path)])

    def _next_after(self, last: int, interval: int) -> int:
        """An opaque snapshot holds all before it, so at fixed intervals their sum would be quadratic."""
        return last + max(interval, last // 2 if self._footprint.opaque else 0)

    def _pin(self, sequence: Sequence, snapshot: Entry | None, length: int) -> None:
        sequence.snapshot_at = length
        self._ledger.pin(sequence, [snapshot] if snapshot else [])


def _lacks(entry: Entry | None) -> bool:
    """Whether a row may be saved under this entry's key: it is not in memory, and no disk job has it."""
    return entry is None or not (entry.in_memory or entry.busy)
