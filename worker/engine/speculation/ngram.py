"""N-gram lookup: guess that the reply goes on as the same words did the last time they appeared.

Tables map an n-gram's hash to the index after it. A collision only costs a guess, as each is checked.
"""

from array import array

import numpy as np

_ORDERS = (1, 2, 3, 6)  # n-gram lengths. Each costs a lookup for every token, and a match is then extended
_PRIME = 0x9E3779B1  # Knuth's multiplicative hash
_SLOTS_PER_TOKEN = 8  # in the prompt's table: two for each order, so that it is at most half full
_OUTPUT_BITS = 15  # the reply's table takes 128 KB, and holds about its last 8,000 tokens
# The chance that a match goes on is learnt for each level of its length. `_PRIORS` has each level's first
# guess, and `_LEVELS` each length's level. Long matches are rare, so they share levels.
_PRIORS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.75, 0.85, 0.92)
_LEVELS = (0, 1, 2, 3, 4, 4, 5, 5, 5, 6, 6, 6, 6, 6, 6, 6, 7)
_LONGEST = len(_LEVELS) - 1
_LEARNING_RATE = 0.12  # remembers about eight guesses, as a reply moves between quoting and writing


class PromptNgrams:
    """The n-grams of a prompt, indexed once for all of its choices."""

    def __init__(self, prompt: "array[int]") -> None:
        bits = (_SLOTS_PER_TOKEN * len(prompt)).bit_length()
        self.shift = 32 - bits
        table = np.zeros(1 << bits, np.int32)
        ids = np.array(prompt, np.uint32) + 1
        hashes = np.zeros(len(ids) + 1, np.uint32)
        for order in range(1, min(_ORDERS[-1], len(ids)) + 1):
            hashes = (hashes[1:] + ids[: len(ids) - order + 1]) * np.uint32(_PRIME)
            if order in _ORDERS:
                table[hashes >> self.shift] = np.arange(order, len(ids) + 1)
        self.table = table.data


class NgramLookup:
    """Follows a sequence at a constant cost a token, and scores its guesses whether or not they are run."""

    def __init__(self, tokens: "array[int]", prompt: PromptNgrams) -> None:
        self._tokens = tokens
        self._prompt = prompt
        self._output = np.zeros(1 << _OUTPUT_BITS, np.int32).data
        self._source = 0  # the index of the token that is expected again
        self._matched = 0
        self._rates = list(_PRIORS)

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
                slot = digest >> 32 - _OUTPUT_BITS
                if order > self._matched:
                    candidates += self._prompt.table[digest >> self._prompt.shift], self._output[slot]
                self._output[slot] = end
        for source in [each for each in reversed(candidates) if 0 < each < end]:
            length = 0
            while length < min(source, _LONGEST) and tokens[source - 1 - length] == tokens[-1 - length]:
                length += 1
            if length > self._matched:
                self._source, self._matched = source, length
                break

    def rate(self, offset: int) -> float:
        """The chance that the guess `offset` tokens on is right, if those before it are."""
        return self._rates[_LEVELS[min(self._matched + offset, _LONGEST)]] if self._matched else 0.0

    def guess(self, count: int) -> list[int]:
        known = self._tokens[self._source : self._source + count].tolist()
        return (known * count)[:count]  # a source near the end means a loop
