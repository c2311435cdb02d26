"""Executes plans on caches that hold real token ids, and checks them.

It raises if a plan names what is not there, continues a row with the wrong tokens, writes past a capacity or
passes the budget. The model's next token is a hash of all before it, so a wrong cache gives a wrong reply.
"""

import random
from array import array
from dataclasses import dataclass

import msgspec
import numpy as np

from mlxd.worker.plan import ops
from mlxd.worker.plan.footprint import MAX_PASS_WIDTH
from mlxd.worker.plan.images import ImageCost
from mlxd.worker.plan.ops import DiskReport, EntryKey, EntryKind, Plan, Result
from mlxd.worker.plan.spans import cache_keys
from mlxd.worker.plan.spec import ModelSpec

from .models import Architecture

VOCABULARY = 100_003
IMAGE_COST = ImageCost(tower=40_000_000, features=2_000_000, workspace=20_000_000)
HEAD_SHARE = 0.01  # what a head's projections add to every pass, whether or not it drafts
_IMAGE_SECONDS = 0.8
_COPY_BYTES_PER_SECOND = 100e9
_decode = msgspec.msgpack.Decoder(Plan).decode


def extend(digest: int, tokens: list[int]) -> list[int]:
    """The digest of a text after each of these further tokens."""
    return [digest := (digest * 1_000_003 + token + 1) % 2_147_483_647 for token in tokens]


def next_token(digest: int, noise_stream: int, mask: bytes | None = None) -> int:
    """With a mask, the first allowed token from there on."""
    token = (digest ^ noise_stream) % VOCABULARY
    while mask and not mask[token >> 3] >> (token & 7) & 1:
        token = (token + 1) % VOCABULARY
    return token


@dataclass
class _Batch:
    rows: list[list[int]]  # the digest after each token
    groups: list[tuple[int, int, int]]  # each one's rows, slots and capacity

    def locate(self, row: int) -> tuple[int, int]:
        """The row's group, and its place there."""
        return [(index, at) for index, (count, _, _) in enumerate(self.groups) for at in range(count)][row]


class SimulatedRunner:
    def __init__(self, model: Architecture, spec: ModelSpec, budget: int, noise: float, seed: int) -> None:
        self.now = 1.0
        self.budget = budget
        self.acceptance = 0.7  # of a network's first draft
        self.fading = 1.0  # each later draft's, over that of the one before
        self.disk_bytes_per_second = 2e9
        self.stall = 0.0  # seconds that the next pass loses to something else on the machine
        self.compile_seconds = 0.0  # that the first pass of each shape loses
        self.passes: list[tuple[int, int]] = []  # rows and width
        self.copied_bytes = self.written_bytes = 0
        self.batches: dict[int, _Batch] = {}
        self.entries: dict[EntryKey, list[int]] = {}
        self.disk: dict[EntryKey, list[int]] = {}
        self._model, self._spec, self._footprint = model, spec, spec.footprint
        self._noise, self._random = noise, random.Random(seed)
        self._jobs: list[tuple[float, ops.Write | ops.Read]] = []
        self._entry_bytes = 0
        self._to_encode: dict[EntryKey, float] = {}  # seconds left, for the tower and each image in memory
        self._logits: list[int] = []
        self._drafts: list[list[int]] = []

    def entry_bytes(self, key: EntryKey, digests: list[int]) -> int:
        size = self._footprint.span_bytes if key.kind is EntryKind.SPAN else self._footprint.snapshot_bytes
        return size(key.num_tokens if key.kind is EntryKind.SPAN else digests[0])

    @property
    def used(self) -> int:
        live = sum(self._bytes(batch) for batch in self.batches.values())
        images = sum(
            IMAGE_COST.tower if key == ops.TOWER_KEY else IMAGE_COST.features for key in self._to_encode
        )
        return self._footprint.weight_bytes + live + self._entry_bytes + images

    @property
    def disk_busy(self) -> bool:
        return bool(self._jobs)

    def wait_for_disk(self) -> None:
        self.now = max(self.now, self._jobs[0][0])

    def _bytes(self, batch: _Batch) -> int:
        return sum(slots * self._footprint.row_bytes(capacity) for _, slots, capacity in batch.groups)

    def _allocate(self, transient: int) -> None:
        assert self.used + transient <= self.budget, f"{self.used + transient - self.budget} bytes over"

    def _copy(self, nbytes: int, result: Result) -> None:
        self.copied_bytes += nbytes
        result.other_seconds += nbytes / _COPY_BYTES_PER_SECOND
        self.now += nbytes / _COPY_BYTES_PER_SECOND

    def lose_memory(self) -> None:
        self.batches, self.entries, self._jobs, self._entry_bytes, self._to_encode = {}, {}, [], 0, {}

    def execute(self, plan: Plan) -> Result:
        result = Result()
        for op in _decode(msgspec.msgpack.encode(plan)):
            getattr(self, f"_{type(op).__name__.lower()}")(op, result)
        while self._jobs and self._jobs[0][0] <= self.now:
            result.disk.append(self._finish(self._jobs.pop(0)[1]))
        return result

    def _put(self, key: EntryKey, digests: list[int]) -> None:
        assert key not in self.entries
        self.entries[key] = digests
        self._entry_bytes += self.entry_bytes(key, digests)

    def _evict(self, op: ops.Evict, _: Result) -> None:
        for key in op.keys:
            if key.kind in (EntryKind.FEATURES, EntryKind.TOWER):
                del self._to_encode[key]
            else:
                self._entry_bytes -= self.entry_bytes(key, self.entries.pop(key))

    def _restore(self, op: ops.Restore, result: Result) -> None:
        row = [digest for key in op.spans for digest in self.entries[key]][: op.length]
        assert op.batch not in self.batches
        assert len(row) == op.length and bool(op.snapshot) == bool(row and self._footprint.needs_snapshots)
        assert not op.snapshot or self.entries[op.snapshot] == [op.length, row[-1]]
        self._evict(ops.Evict(op.spans if op.move else []), result)
        self.batches[op.batch] = _Batch([row], [(1, 1, op.capacity)])
        self._allocate(op.move * op.capacity * self._footprint.largest_layer_token_bytes)
        self._copy(self._footprint.row_bytes(op.capacity), result)

    def _save(self, op: ops.Save, result: Result) -> None:
        row, before = self.batches[op.batch].rows[op.row], self._entry_bytes
        if op.move:
            del self.batches[op.batch]
        for start, key in op.spans:
            digests = row[start : start + key.num_tokens]
            tokens = np.frombuffer(key.tokens, np.uint32).tolist()
            assert digests == extend(row[start - 1] if start else 0, tokens)
            self._put(key, digests)
        if op.snapshot:
            self._put(op.snapshot, [len(row), row[-1]])
        self._allocate(0)
        self._copy(self._entry_bytes - before, result)

    def _regroup(self, op: ops.Regroup, result: Result) -> None:
        footprint, new, fresh = self._footprint, _Batch([], []), []
        places = [
            [(batch, *self.batches[batch].locate(row)) for batch, row in each.rows] for each in op.groups
        ]
        for group, own in zip(op.groups, places, strict=True):
            rows, kept = [self.batches[batch].rows[row] for batch, row in group.rows], ()
            assert len(rows) <= group.slots and max(map(len, rows)) <= group.capacity
            if group.host is None:
                fresh.append(group)
            else:
                batch, index = kept = own[group.host][:2]
                assert self.batches[batch].groups[index][1:] == (group.slots, group.capacity)
                assert all(place[:2] != kept for others in places if others is not own for place in others)
            moved = [row for at, row in enumerate(rows) if own[at] != (*kept, at)]
            self._copy(sum(map(len, moved)) * footprint.token_bytes, result)
            new.rows += rows
            new.groups.append((len(rows), group.slots, group.capacity))
        whole = sum(len(group.rows) * footprint.row_bytes(group.capacity) for group in fresh)
        self._allocate(0 if op.by_layer else whole)
        for batch in op.batches:
            del self.batches[batch]
        self.batches[op.batch] = new
        self._allocate(
            sum(each.slots * each.capacity for each in fresh) * footprint.largest_layer_token_bytes
        )

    def _free(self, op: ops.Free, _: Result) -> None:
        del self.batches[op.batch]

    def _write(self, op: ops.Write | ops.Read, _: Result) -> None:
        source = self.disk if isinstance(op, ops.Read) else self.entries
        moving = [key for key in op.keys if key in source and (source is self.disk or key not in self.disk)]
        start = max([self.now, *(due for due, _ in self._jobs[-1:])])
        nbytes = sum(self.entry_bytes(key, source[key]) for key in moving)
        self._jobs.append((start + nbytes / self.disk_bytes_per_second, op))

    _read = _write

    def _delete(self, op: ops.Delete, _: Result) -> None:
        self.disk.pop(op.key, None)

    def _finish(self, op: ops.Write | ops.Read) -> DiskReport:
        for key in op.keys:
            if isinstance(op, ops.Read) and key in self.disk:
                self._put(key, self.disk[key])
            elif key in self.entries and key not in self.disk:
                self.disk[key] = self.entries[key]
                self.written_bytes += self.entry_bytes(key, self.entries[key])
        present, absent = ([key for key in op.keys if (key in self.disk) is each] for each in (True, False))
        return DiskReport(isinstance(op, ops.Read), present, absent)

    def _encode(self, op: ops.Encode, result: Result) -> None:
        key = ops.features_key(op.image.digest)
        self._to_encode = {ops.TOWER_KEY: 0.0, key: _IMAGE_SECONDS} | self._to_encode
        assert [each for each, left in self._to_encode.items() if left] == [key]
        self._allocate(IMAGE_COST.workspace)
        self.now += (seconds := min(op.seconds, self._to_encode[key]))
        self._to_encode[key] -= seconds
        result.encoded = not self._to_encode[key]

    def _with_image(self, segment: ops.Segment) -> list[int]:
        """An image's cache keys stand for its features."""
        if not (span := segment.image):
            return segment.tokens
        assert not self._to_encode[ops.features_key(span.digest)]
        tokens = array("I", [0] * segment.start + segment.tokens + [0] * span.end)
        end = segment.start + len(segment.tokens)
        return cache_keys(tokens, [span])[segment.start : end].tolist() + tokens[span.end : end].tolist()

    def _draft(self, op: ops.Draft, result: Result) -> None:
        rows, (drafter,) = self.batches[op.batch].rows, self._spec.drafters
        steps = min(op.depth, 1) if drafter.block else op.depth
        self.now += steps * drafter.weight_share * self._model.curve.seconds(len(rows), 1, 0)
        self._drafts = result.drafts = [[] for _ in op.requests]
        for row, tokens, request, drafts in zip(rows, op.tokens, op.requests, self._drafts, strict=False):
            (digest,) = extend(row[-1] if row else 0, tokens[-1:])
            for ahead in range(op.depth):
                wrong = self._random.random() >= self.acceptance * self.fading**ahead
                drafts.append(next_token(digest, request.noise_stream) + wrong)
                (digest,) = extend(digest, drafts[-1:])

    def _forward(self, op: ops.Forward, result: Result) -> None:
        rows, inputs = self.batches[op.batch].rows, []
        for at, (row, segment) in enumerate(zip(rows, op.segments, strict=True)):
            assert segment.start == len(row)
            drafts = segment.drafts
            inputs.append(
                self._with_image(segment)
                + (self._drafts[at][:drafts] if type(drafts) is int and drafts else drafts or [])
            )
        self._run(op.batch, inputs, any(segment.drafts for segment in op.segments), result)
        if op.segments[0].drafts:
            del self._logits[: len(op.segments[0].tokens) - 1]  # those of carried tokens

    def _overlappedforward(self, op: ops.OverlappedForward, result: Result) -> None:
        self._run(op.batch, [[token] for token in result.tokens], False, result)

    def _run(self, batch: int, inputs: list[list[int]], tentative: bool, result: Result) -> None:
        rows, width = self.batches[batch].rows, max(map(len, inputs))
        self._starts, padded = list(map(len, rows)), []
        for count, _, capacity in self.batches[batch].groups:
            padded += [max(self._starts[len(padded) :][:count]) + width] * count
            assert padded[-1] <= capacity
        assert len(inputs) == len(rows) == len(padded)
        context = sum(padded) // len(rows)
        self._logits = []
        for row, tokens in zip(rows, inputs, strict=True):
            row += (digests := extend(row[-1] if row else 0, tokens))
            self._logits += digests + [-1] * (width - len(digests)) if tentative else digests[-1:]
        workspace = self._model.workspace(len(rows), width, context, len(self._logits))
        self._allocate(workspace)
        result.workspace = workspace if width > MAX_PASS_WIDTH else None
        if self.compile_seconds and (len(rows), width) not in self.passes:
            self.now += self.compile_seconds
        self.passes.append((len(rows), width))
        factor = self._random.lognormvariate(0, self._noise) * (1 + HEAD_SHARE * len(self._spec.drafters))
        self.now += factor * self._model.curve.seconds(len(rows), width, context) + self.stall
        self.stall = 0.0

    def _sample(self, op: ops.Sample, result: Result) -> None:
        pairs = zip(op.cells, op.requests, strict=True)
        result.tokens = [next_token(self._logits[cell], each.noise_stream, each.mask) for cell, each in pairs]

    def _commit(self, op: ops.Commit, _: Result) -> None:
        for row, start, keep in zip(self.batches[op.batch].rows, self._starts, op.keep, strict=True):
            assert start + keep <= len(row)
            del row[start + keep :]
