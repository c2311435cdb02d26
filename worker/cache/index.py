"""Which prefixes are cached, wherever their arrays are.

The index is a trie whose edges are blocks of `BLOCK` tokens. An entry names its parent by a hash of
all the tokens before it, so entries never split or point at each other: each can be evicted,
written or lost alone, and conversations share the blocks that they have in common.
"""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

BLOCK = 256
ENTRY_OVERHEAD = 4096  # its tokens, its file's header and its place in the index
_TOKEN = np.dtype("<u4")
_ROOT = b""


class Kind(IntEnum):
    SPAN = 0  # keys and values of the entry's own tokens
    SNAPSHOT = 1  # window and recurrent state after the entry's last token


@dataclass(eq=False)
class Entry:
    kind: Kind
    parent: bytes
    tokens: bytes  # from 1 to BLOCK of them
    nbytes: int = 0
    stored: Any = None  # the arrays, while they are in memory
    on_disk: bool = False
    unwritten: bool = False  # waiting for the disk
    holds: int = 0  # rows that will want it soon

    @property
    def name(self) -> str:
        return hashlib.sha256(bytes([self.kind]) + _chain(self.parent, self.tokens)).hexdigest()[:40]


@dataclass
class Match:
    length: int = 0  # tokens that every layer can restore
    shared: int = 0  # tokens in common with a cached prefix, restorable or not
    spans: list[Entry] = field(default_factory=list)
    snapshot: Entry | None = None

    @property
    def entries(self) -> list[Entry]:
        """Deepest first: the order in which they are best evicted."""
        return [*([self.snapshot] if self.snapshot else []), *reversed(self.spans)]


def _chain(parent: bytes, tokens: bytes) -> bytes:
    return hashlib.sha256(parent + tokens).digest()


def _pack(tokens: Sequence[int]) -> bytes:
    return np.asarray(tokens, _TOKEN).tobytes()


def _common(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // _TOKEN.itemsize
    differs = np.flatnonzero(np.frombuffer(a, _TOKEN, count) != np.frombuffer(b, _TOKEN, count))
    return int(differs[0]) if len(differs) else count


class Trail:
    """A row's tokens as blocks. Tokens are only ever appended, so whole blocks are hashed once."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._blocks: list[bytes] = []
        self._parents = [_ROOT]
        self._catch_up()

    def _catch_up(self) -> None:
        for start in range(len(self._blocks) * BLOCK, len(self._tokens) - BLOCK + 1, BLOCK):
            self._blocks.append(_pack(self._tokens[start : start + BLOCK]))
            self._parents.append(_chain(self._parents[-1], self._blocks[-1]))

    def blocks(self, length: int, first: int = 0) -> Iterator[tuple[int, bytes, bytes]]:
        """The start, parent and tokens of each block in the first `length` tokens."""
        self._catch_up()
        for start in range(first * BLOCK, length, BLOCK):
            whole = start + BLOCK <= length
            tokens = self._blocks[start // BLOCK] if whole else _pack(self._tokens[start:length])
            yield start, self._parents[start // BLOCK], tokens

    def common_length(self, other: "Trail") -> int:
        pairs = zip(self._parents[1:], other._parents[1:], strict=False)
        start = BLOCK * sum(mine == theirs for mine, theirs in pairs)
        block = slice(start, start + BLOCK)
        return start + _common(_pack(self._tokens[block]), _pack(other._tokens[block]))


def _tokens_of(entry: Entry) -> bytes:
    return entry.tokens


class Index:
    def __init__(self, needs_snapshots: bool) -> None:
        self._needs_snapshots = needs_snapshots
        self._children: dict[tuple[Kind, bytes], list[Entry]] = {}  # each sorted by tokens

    def add(self, entry: Entry) -> None:
        insort(self._children.setdefault((entry.kind, entry.parent), []), entry, key=_tokens_of)

    def remove(self, entry: Entry) -> None:
        siblings = self._children.get((entry.kind, entry.parent), [])
        place = bisect_left(siblings, entry.tokens, key=_tokens_of)
        if siblings[place : place + 1] == [entry]:
            del siblings[place]
            if not siblings:
                del self._children[entry.kind, entry.parent]

    def _neighbours(self, kind: Kind, parent: bytes, tokens: bytes) -> list[Entry]:
        """The entries just before and after `tokens` in order. No other has more in common with them."""
        siblings = self._children.get((kind, parent), [])
        place = bisect_left(siblings, tokens, key=_tokens_of)
        return siblings[max(0, place - 1) : place + 1]

    def find(self, kind: Kind, parent: bytes, tokens: bytes) -> Entry | None:
        """The entry that holds these tokens. A span may hold more after them."""
        for entry in self._neighbours(kind, parent, tokens):
            if entry.tokens == tokens or (kind is Kind.SPAN and entry.tokens.startswith(tokens)):
                return entry
        return None

    def superseded_by(self, span: Entry) -> list[Entry]:
        neighbours = self._neighbours(Kind.SPAN, span.parent, span.tokens)
        return [entry for entry in neighbours if entry is not span and span.tokens.startswith(entry.tokens)]

    def match(self, trail: Trail, limit: int) -> Match:
        """The longest restorable prefix of the first `limit` tokens."""
        match, path = Match(), []
        for start, parent, tokens in trail.blocks(limit):
            overlaps = [
                (
                    BLOCK
                    if entry.tokens == tokens and limit - start >= BLOCK
                    else _common(entry.tokens, tokens),
                    entry,
                )
                for entry in self._neighbours(Kind.SPAN, parent, tokens)
            ]
            count, entry = max(
                overlaps, key=lambda pair: (pair[0], pair[1].stored is not None), default=(0, None)
            )
            if entry is None or count == 0:
                break
            match.spans.append(entry)
            match.shared = start + count
            path.append((start, parent, tokens[: count * _TOKEN.itemsize]))
            if count < BLOCK:
                break
        match.length = match.shared
        if self._needs_snapshots:
            match.length, match.snapshot = self._deepest_snapshot(path)
            del match.spans[-(-match.length // BLOCK) :]
        return match

    def _deepest_snapshot(self, path: list[tuple[int, bytes, bytes]]) -> tuple[int, Entry | None]:
        for start, parent, tokens in reversed(path):
            # Among prefixes of one text, the later in order is the longer.
            for entry in reversed(self._children.get((Kind.SNAPSHOT, parent), [])):
                if tokens.startswith(entry.tokens):
                    return start + len(entry.tokens) // _TOKEN.itemsize, entry
        return 0, None
