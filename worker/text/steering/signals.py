"""What graceful steering reads in a thought. Each costs a constant time per token."""

# Latin, CJK, Arabic and Urdu, Devanagari, Armenian, Ethiopic, Myanmar, Khmer, Tibetan, Greek.
_FULL_STOPS = frozenset(".!?…。！？．｡؟۔।॥։።፧။។།\u037e")
_AFTER_A_STOP = " \t\"')]*”’»」』）"


def _ends_sentence(text: str) -> bool:
    last = text.rstrip(_AFTER_A_STOP)[-1:]
    return last == "\n" or last in _FULL_STOPS


class Sentences:
    """Knows when a thought is between sentences and outside a code fence."""

    def __init__(self) -> None:
        self.at_boundary = False
        self._tail = ""
        self._in_fence = False
        self._backticks = 0

    def observe(self, text: str) -> None:
        for character in text:
            self._backticks = self._backticks + 1 if character == "`" else 0
            self._in_fence ^= self._backticks == 3
        ended = _ends_sentence(text) or (self._after_number() and text.isspace())
        self._tail = (self._tail + text)[-2:]
        self.at_boundary = ended and not self._in_fence and not self._after_number()

    def _after_number(self) -> bool:
        """The stop in "3." may be a decimal point."""
        return self._tail[:1].isdigit() and self._tail[1:] == "."


class ConfidentRun:
    """A model that has been sure of every token for a while has usually found its answer."""

    WARM_UP, LENGTH, PROBABILITY = 400, 30, 0.95

    def __init__(self) -> None:
        self._seen = self._run = 0

    def observe(self, confidence: float) -> bool:
        self._seen += 1
        self._run = self._run + 1 if self._seen > self.WARM_UP and confidence >= self.PROBABILITY else 0
        return self._run >= self.LENGTH


class Loop:
    """Finds a passage that comes three times running, with at least 64 tokens of it repeated."""

    NGRAM, SHORTEST = 8, 64

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._last_seen: dict[int, int] = {}
        self._period = self._run = 0

    def observe(self, token: int) -> bool:
        tokens = self._tokens
        tokens.append(token)
        ngram = hash(tuple(tokens[-self.NGRAM :]))
        if self._period and tokens[-1 - self._period] == token:
            self._run += 1
        else:
            self._period = len(tokens) - self._last_seen.get(ngram, len(tokens))
            self._run = self.NGRAM if self._period else 0
        self._last_seen[ngram] = len(tokens)
        return self._run >= max(2 * self._period, self.SHORTEST)
