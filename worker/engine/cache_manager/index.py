"""Which prefixes are cached, in memory or on disk.

The index is a trie whose edges are blocks of `BLOCK` tokens. An entry names its parent by a hash of
all the tokens before it, so entries never split or point at each other: each can be evicted,
written or lost alone, and conversations share the blocks that they have in common.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from ...plan.blocks import BLOCK, BlockHashes, common_tokens
from ...plan.ops import EntryKey, EntryKind


@dataclass(eq=False)
class Entry:
    key: EntryKey
    nbytes: int
    in_memory: bool = False
    on_disk: bool = False
    writing: bool = False
    loading: bool = False
    used_at: float = 0.0
    pins: int = 0  # holders that will want it soon
    # The snapshots taken before and after one reply, this one among them. The next turn resumes at one of
    # them, and then neither is worth writing to the disk.
    same_turn: tuple["Entry", ...] = ()

    @property
    def busy(self) -> bool:
        """Whether a job of the disk has it."""
        return self.writing or self.loading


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


def _tokens_of(entry: Entry) -> bytes:
    return entry.key.tokens


class Index:
    def __init__(self, needs_snapshots: bool) -> None:
        self._needs_snapshots = needs_snapshots
        self._entries: dict[EntryKey, Entry] = {}
        self._children: dict[tuple[EntryKind, bytes], list[Entry]] = {}  # each sorted by tokens

    def get(self, key: EntryKey) -> Entry | None:
        return self._entries.get(key)

    def add(self, entry: Entry) -> None:
        self._entries[entry.key] = entry
        insort(self._children.setdefault((entry.key.kind, entry.key.parent), []), entry, key=_tokens_of)

    def remove(self, entry: Entry) -> None:
        key = entry.key
        del self._entries[key]
        siblings = self._children[key.kind, key.parent]
        del siblings[bisect_left(siblings, key.tokens, key=_tokens_of)]
        if not siblings:
            del self._children[key.kind, key.parent]

    def _neighbours(self, key: EntryKey) -> list[Entry]:
        """The entries just before and after the key in order. No other has more in common with it."""
        siblings = self._children.get((key.kind, key.parent), [])
        at = bisect_left(siblings, key.tokens, key=_tokens_of)
        return siblings[max(0, at - 1) : at + 1]

    def covering(self, span: EntryKey) -> Entry | None:
        """The span that holds these tokens, and perhaps more after them."""
        return self.get(span) or next(
            (entry for entry in self._neighbours(span) if entry.key.tokens.startswith(span.tokens)), None
        )

    def covered_by(self, span: EntryKey) -> list[Entry]:
        """The shorter spans just before this one in order that hold nothing more than it does."""
        siblings = self._children.get((span.kind, span.parent), [])
        before = reversed(siblings[: bisect_left(siblings, span.tokens, key=_tokens_of)])
        return list(takewhile(lambda entry: span.tokens.startswith(entry.key.tokens), before))

    def match(self, blocks: BlockHashes, limit: int) -> Match:
        """The longest restorable prefix of the first `limit` tokens."""
        match = Match()
        for start, key in blocks.spans(limit):
            if entry := self.get(key):
                count = key.num_tokens
            else:
                overlaps = [(common_tokens(e.key.tokens, key.tokens), e) for e in self._neighbours(key)]
                count, entry = max(overlaps, key=lambda pair: (pair[0], pair[1].in_memory), default=(0, None))
            if entry is None or count == 0:
                break
            match.spans.append(entry)
            match.shared = start + count
            if count < BLOCK:
                break
        match.length = match.shared
        if self._needs_snapshots:
            match.length, match.snapshot = next(self.snapshots(blocks, match.shared), (0, None))
            del match.spans[-(-match.length // BLOCK) :]
        return match

    def snapshots(self, blocks: BlockHashes, limit: int) -> Iterator[tuple[int, Entry]]:
        """The snapshots within the first `limit` tokens and their lengths, the longest first."""
        for start in reversed(range(0, limit, BLOCK)):
            key = blocks.snapshot(min(start + BLOCK, limit))
            # Among prefixes of one text, the later in order is the longer.
            for entry in reversed(self._children.get((key.kind, key.parent), [])):
                if key.tokens.startswith(entry.key.tokens):
                    yield start + entry.key.num_tokens, entry
