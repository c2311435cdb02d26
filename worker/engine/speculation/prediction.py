"""Follows a reply through the text that the client expects it to be."""

# When the reply leaves the prediction, its last few tokens are an anchor that finds the position again.
_ANCHOR = 4  # tokens, which may match anywhere
# A shorter anchor often matches by chance, so it may move the position only forward, by this many tokens.
_SHORT_ANCHORS = {2: 128, 1: 16}


class Prediction:
    def __init__(self, tokens: list[int]) -> None:
        self._text = "".join(map(chr, tokens))  # a character for each token, so that `str.find` searches it
        self._recent = ""
        self._position = 0
        self._used = bytearray(len(tokens))
        self.run = _ANCHOR  # tokens matched in a row; 0 while the position is lost

    @property
    def accepted(self) -> int:
        """Predicted tokens that the reply holds. The count is the same whether or not they were drafted."""
        return self._used.count(1)

    @property
    def rejected(self) -> int:
        return self._used.count(0)

    def observe(self, token: int) -> None:
        self._recent = self._recent[1 - _ANCHOR :] + chr(token)
        if self.run and self._text.startswith(chr(token), self._position):
            self._used[self._position] = 1
            self._position, self.run = self._position + 1, self.run + 1
        else:
            self._position, self.run = self._find_position()
            self._used[self._position - self.run : self._position] = b"\1" * self.run

    def _find_position(self) -> tuple[int, int]:
        """The position after the longest anchor that matches, and that anchor's length."""
        text, position = self._text, self._position
        for size, reach in {_ANCHOR: len(text), **_SHORT_ANCHORS}.items():
            anchor = self._recent[-size:]
            start = text.find(anchor, max(0, position + 1 - size), position + reach)
            if start < 0 and size == _ANCHOR:
                start = text.rfind(anchor, 0, position)
            if start >= 0 and len(anchor) == size:
                return start + size, size
        return position, 0

    def guess(self, count: int) -> list[int]:
        return list(map(ord, self._text[self._position : self._position + count])) if self.run else []
