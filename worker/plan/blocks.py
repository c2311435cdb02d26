"""Cuts a sequence's tokens into the blocks by which the prefix cache knows them."""

from array import array
from collections.abc import Iterator

import numpy as np

from .ops import EntryKey, EntryKind, block_hash

BLOCK = 256  # tokens. Each block is a file on disk, and a branch stores at most one of them twice
_TOKEN = np.dtype("<u4")


def common_tokens(a: bytes, b: bytes) -> int:
    """The length of the common prefix of two packed runs of tokens."""
    count = min(len(a), len(b)) // _TOKEN.itemsize
    differs = np.flatnonzero(np.frombuffer(a, _TOKEN, count) != np.frombuffer(b, _TOKEN, count))
    return int(differs[0]) if len(differs) else count


class BlockHashes:
    """A sequence's tokens as blocks. Tokens are only ever appended, so whole blocks are hashed once."""

    def __init__(self, tokens: "array[int]", keys: "array[int] | None" = None, root: bytes = b"") -> None:
        """`keys` replace the first tokens in the hashes, as image tokens are alike for all images."""
        self._tokens, self._keys = tokens, keys
        self._root = root
        self._whole: list[EntryKey] = []

    def packed(self, start: int, end: int) -> bytes:
        if self._keys and start < len(self._keys):
            return (self._keys[start:end] + self._tokens[len(self._keys) : end]).tobytes()
        return self._tokens[start:end].tobytes()

    def _key(self, block: int, end: int) -> EntryKey:
        """The key of a block that is cut at `end`. All earlier blocks must be in `_whole`."""
        before = self._whole[block - 1] if block else None
        parent = block_hash(before.parent, before.tokens) if before else self._root
        return EntryKey(EntryKind.SPAN, parent, self.packed(block * BLOCK, end))

    def spans(self, length: int, first: int = 0) -> Iterator[tuple[int, EntryKey]]:
        """The start and key of each block in the first `length` tokens, from the one that holds `first`."""
        for block in range(len(self._whole), length // BLOCK):
            self._whole.append(self._key(block, (block + 1) * BLOCK))
        for start in range(first // BLOCK * BLOCK, length, BLOCK):
            block = start // BLOCK
            yield start, self._whole[block] if start + BLOCK <= length else self._key(block, length)

    def snapshot(self, length: int) -> EntryKey:
        ((_, span),) = self.spans(length, length - 1)
        return EntryKey(EntryKind.SNAPSHOT, span.parent, span.tokens)

    def common_length(self, other: "BlockHashes") -> int:
        if self._root != other._root:
            return 0
        return common_tokens(self.packed(0, len(other._tokens)), other.packed(0, len(self._tokens)))
