"""How often a network's drafts are accepted, learnt while serving.

    chance of a miss = the drafter's usual one at that depth * a factor for the sequence

Depth matters because a head's later drafts build on its own earlier ones, and many heads were trained only on
the model's tokens. The factor follows the text, as code is easier to guess than prose.
"""

from collections.abc import Iterator
from dataclasses import dataclass

_FIRST_MISS_RATE = 0.3  # until measured: low enough that a new drafter is tried on any model
# Priors, as the observations that they count for:
_FIRST_PRIOR = 12  # trials, so that a few steps overrule the guess above
_DEEPER_PRIOR = 40  # trials. A depth starts at the rate of the one before it, as few drafts get far
_SEQUENCE_PRIOR = 4  # misses, so that one unlucky step does not stop a sequence's drafts
# What each observation leaves of the older ones:
_USUAL_MEMORY = 0.998  # about 500 trials, which span several replies
_SEQUENCE_MEMORY = 0.97  # about 30 steps, as a reply moves between prose and code


@dataclass
class Misses:
    """Recent rejected drafts (`count`), over how many were tried or were expected to miss (`exposure`)."""

    count: float = 0.0
    exposure: float = 0.0

    def rate(self, prior: float, weight: float) -> float:
        """The observed rate, blended with a prior that counts as `weight` of exposure."""
        return (self.count + weight * prior) / (self.exposure + weight)

    def add(self, count: float, exposure: float, memory: float) -> None:
        self.count, self.exposure = memory * self.count + count, memory * self.exposure + exposure


class Acceptance:
    def __init__(self, max_depth: int) -> None:
        # Depths share a record with those of the same bit length, as few drafts get that far.
        self._usual = [Misses() for _ in range((max_depth - 1).bit_length() + 1)]
        self._miss_rates = [_FIRST_MISS_RATE] * len(self._usual)

    def rates(self, sequence: Misses, depth: int) -> Iterator[float]:
        """For each draft, the chance that it is accepted if those before it are."""
        factor = sequence.rate(1, _SEQUENCE_PRIOR)
        for position in range(depth):
            yield 1 - self._miss_rates[position.bit_length()] * factor

    def learn(self, sequence: Misses, drafted: int, accepted: int) -> None:
        factor, expected = sequence.rate(1, _SEQUENCE_PRIOR), 0.0
        for position in range(min(drafted, accepted + 1)):
            expected += self._miss_rates[position.bit_length()]
            self._usual[position.bit_length()].add(position == accepted, factor, _USUAL_MEMORY)
        sequence.add(accepted < drafted, expected, _SEQUENCE_MEMORY)
        rate = _FIRST_MISS_RATE
        for index, usual in enumerate(self._usual):
            rate = self._miss_rates[index] = usual.rate(rate, _DEEPER_PRIOR if index else _FIRST_PRIOR)
