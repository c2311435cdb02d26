"""N-gram lookup: guess that the reply goes on as the same words did the last time they appeared."""

import numpy as np

_ORDERS = (1, 2, 3, 6)
_PRIME = 0x9E3779B1
_SLOTS_PER_TOKEN = 8
_EXPECTED_REPLY = 4096
# By how many tokens have matched so far: the first guess at how often the next one matches too.
_PRIORS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.75, 0.85, 0.92)
_LEVELS = (0, 1, 2, 3, 4, 4, 5, 5, 5, 6, 6, 6, 6, 6, 6, 6, 7)
_LONGEST = len(_LEVELS) - 1
_LEARNING_RATE = 0.12


class Lookup:
    """Follows a row's tokens at a constant cost each, and scores its guesses whether or not they are run."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._source = 0  # the index of the token that is expected again
        self._matched = 0
        self._rates = list(_PRIORS)
        # Maps an n-gram's hash to the index after it. A collision only costs a guess, as each is checked.
        bits = (_SLOTS_PER_TOKEN * (len(tokens) + _EXPECTED_REPLY)).bit_length()
        self._shift = 32 - bits
        table = np.zeros(1 << bits, np.int32)
        ids = np.array(tokens, np.uint32) + 1
        hashes = np.zeros(len(ids) + 1, np.uint32)
        for order in range(1, min(_ORDERS[-1], len(ids)) + 1):
            hashes = (hashes[1:] + ids[: len(ids) - order + 1]) * np.uint32(_PRIME)
            if order in _ORDERS:
                table[hashes >> self._shift] = np.arange(order, len(ids) + 1)
        self._table = table.data

    def observe(self) -> None:
        """Take in the token that was just appended."""
        tokens, end = self._tokens, len(self._tokens)
        if self._matched:
            hit, level = tokens[self._source] == tokens[-1], _LEVELS[self._matched]
            self._rates[level] += _LEARNING_RATE * (hit - self._rates[level])
            self._source += 1
            self._matched = min(self._matched + 1, _LONGEST) if hit else 0
        digest, candidates = 0, []
        for order, token in enumerate(tokens[: -_ORDERS[-1] - 1 : -1], 1):
            digest = (digest + token + 1) * _PRIME & 0xFFFFFFFF
            if order in _ORDERS:
                slot = digest >> self._shift
                if order > self._matched and 0 < self._table[slot] < end:
                    candidates.append(self._table[slot])
                self._table[slot] = end
        for source in reversed(candidates):
            length = 0
            while length < min(source, _LONGEST) and tokens[source - 1 - length] == tokens[-1 - length]:
                length += 1
            if length > self._matched:
                self._source, self._matched = source, length
                break

    def rate(self, ahead: int) -> float:
        """The chance that the guess `ahead` places on is right, if those before it are."""
        return self._rates[_LEVELS[min(self._matched + ahead, _LONGEST)]] if self._matched else 0.0

    def guess(self, count: int) -> list[int]:
        known = self._tokens[self._source : self._source + count]
        return (known * count)[:count]  # a source near the end means a loop
