"""Follows a reply through the text that the client expects it to be."""

from bisect import bisect_left
from collections import defaultdict

_ANCHORS = (4, 2, 1)  # tokens that must match to find the position again; a longer anchor is tried first
# A short anchor often matches by chance, so it may move the position only forward: by this many tokens for
# one token, and eight times as far for two.
_NEARBY = 16


class PredictedText:
    """The expected tokens, indexed once for all the choices of a request."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.ends: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for size in _ANCHORS:
            for end in range(size, len(tokens) + 1):
                self.ends[tuple(tokens[end - size : end])].append(end)


class Prediction:
    def __init__(self, text: PredictedText) -> None:
        self._text = text
        self._position = 0
        self._recent: list[int] = []
        self._used = bytearray(len(text.tokens))
        self.run = _ANCHORS[0]  # tokens matched in a row; 0 while the position is lost

    @property
    def accepted(self) -> int:
        """Predicted tokens that the reply holds. The count is the same whether or not they were drafted."""
        return self._used.count(1)

    @property
    def rejected(self) -> int:
        return self._used.count(0)

    def observe(self, token: int) -> None:
        self._recent = [*self._recent[1 - _ANCHORS[0] :], token]
        if self._text.tokens[self._position : self._position + 1] == [token] and self.run:
            self._used[self._position] = 1
            self._position, self.run = self._position + 1, self.run + 1
        else:
            self._find_position()

    def _find_position(self) -> None:
        self.run = 0
        for size in _ANCHORS:
            if len(self._recent) < size or not (ends := self._text.ends.get(tuple(self._recent[-size:]))):
                continue
            end = ends[min(bisect_left(ends, self._position + 1), len(ends) - 1)]
            if size == _ANCHORS[0] or 0 < end - self._position <= _NEARBY * size**3:
                self._position, self.run = end, size
                self._used[end - size : end] = b"\1" * size
                return

    def guess(self, count: int) -> list[int]:
        return self._text.tokens[self._position : self._position + count] if self.run else []
