"""Tokenizes a text of any length in bounded memory.

A tokenizer takes some hundreds of bytes for each token of the text that it is given. So a long text is read
in windows that overlap, and two windows are joined where they give the same tokens at the same places.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import Tokenizer

from ....protocol.cancellation import raise_if_cancelled

WINDOW = 1 << 15  # characters

_OVERLAP = 1 << 11
_AGREEING_TOKENS = 4
_SHIFTS = 32


class _Window(NamedTuple):
    tokens: list[int]
    ends: list[int]  # where each token ends in the whole text
    end: int


def token_runs(tokenizer: Tokenizer, text: str, size: int = WINDOW) -> Iterator[list[int]]:
    """The tokens of the text, without special tokens, about `size` characters at a time."""
    raise_if_cancelled()
    size = max(size, 4 * _OVERLAP)
    # Unlike `encode`, the batch calls let go of the GIL.
    if len(text) <= size:
        yield tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return

    def read(start: int, end: int) -> _Window:
        raise_if_cancelled()
        (encoding,) = tokenizer.encode_batch([text[start:end]], add_special_tokens=False)
        return _Window(encoding.ids, [start + offset for _, offset in encoding.offsets], end)

    window, given = read(0, size), 0
    while window.end < len(text):
        starts = _starts(window, size)
        start = next((at for at in starts if _seam(window, read(at, at + _OVERLAP))), starts[0])
        following = read(start, start + size)
        # Half a window of one repeated character can have no seam. It is then cut between two tokens.
        kept, skipped = _seam(window, following) or (bisect_right(window.ends, start), 0)
        yield window.tokens[given:kept]
        window, given = following, skipped
    yield window.tokens[given:]


def _starts(window: _Window, size: int) -> list[int]:
    """Where the next window may start, best first."""
    starts = []
    for latest in range(window.end - _OVERLAP, window.end - size // 2, -_OVERLAP):
        at = bisect_right(window.ends, latest)
        starts.append(window.ends[at - 1] if at and window.ends[at - 1] > latest - _OVERLAP else latest)
    # A tokenizer that puts a space before its text falls out of step in a run of one character.
    return starts + [starts[0] - shift for shift in range(1, _SHIFTS)]


def _seam(first: _Window, second: _Window) -> tuple[int, int] | None:
    """The index in each window of a token that both agree on, well before the end of either."""
    for at in range(bisect_right(second.ends, min(first.end, second.end) - _OVERLAP // 2)):
        there = bisect_right(first.ends, second.ends[at] - 1)
        ours, theirs = slice(there, there + _AGREEING_TOKENS), slice(at, at + _AGREEING_TOKENS)
        if (first.tokens[ours], first.ends[ours]) == (second.tokens[theirs], second.ends[theirs]):
            return there, at
    return None
