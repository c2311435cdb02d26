"""A drafter that runs a network, and how often its drafts are accepted, which is learnt while serving.

    chance of a miss = the drafter's usual one at that depth * a factor for the sequence

Depth matters because a head's later drafts build on its own earlier ones, and many heads were trained only on
the model's tokens. The factor follows the text, as code is easier to guess than prose.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ...plan.spec import DrafterSpec
from ..sequence import Sequence
from .drafters import WORTHLESS, DraftSource, Offer

_FIRST_MISS_RATE = 0.3  # until measured: low enough that a new drafter is tried on any model
# Priors, as the observations that they count for:
_FIRST_PRIOR = 12  # trials, so that a few steps overrule the guess above
_DEEPER_PRIOR = 40  # trials. A depth starts at the rate of the one before it, as few drafts get far
_SEQUENCE_PRIOR = 4  # misses, so that one unlucky step does not stop a sequence's drafts
# What each observation leaves of the older ones:
_USUAL_MEMORY = 0.998  # about 500 trials, which span several replies
_SEQUENCE_MEMORY = 0.97  # about 30 steps, as a reply moves between prose and code


@dataclass
class _Misses:
    """Recent rejected drafts (`count`), over how many were tried or were expected to miss (`exposure`)."""

    count: float = 0.0
    exposure: float = 0.0

    def rate(self, prior: float, weight: float) -> float:
        """The observed rate, blended with a prior that counts as `weight` of exposure."""
        return (self.count + weight * prior) / (self.exposure + weight)

    def add(self, count: float, exposure: float, memory: float) -> None:
        self.count, self.exposure = memory * self.count + count, memory * self.exposure + exposure


class NetworkDrafter(DraftSource):
    def __init__(self, spec: DrafterSpec) -> None:
        self.name, self.network, self._max_depth = spec.name, spec, spec.max_depth
        # Depths share a record with those of the same bit length, as few drafts get that far.
        self._usual = [_Misses() for _ in range((spec.max_depth - 1).bit_length() + 1)]
        self._miss_rates = [_FIRST_MISS_RATE] * len(self._usual)
        self._by_sequence: WeakKeyDictionary[Sequence, _Misses] = WeakKeyDictionary()

    def draft(self, sequence: Sequence, depth: int) -> Offer | None:
        factor = self._by_sequence.setdefault(sequence, _Misses()).rate(1, _SEQUENCE_PRIOR)
        rates = (1 - self._miss_rates[at.bit_length()] * factor for at in range(min(depth, self._max_depth)))
        # A first draft is always on offer, so that exploration can find that a poor drafter has become good.
        return self._offer([], (max(rate, WORTHLESS) for rate in rates))

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        super().learn(sequence, drafted, accepted)
        own = self._by_sequence[sequence]
        factor, expected = own.rate(1, _SEQUENCE_PRIOR), 0.0
        for position in range(min(drafted, accepted + 1)):
            expected += self._miss_rates[position.bit_length()]
            self._usual[position.bit_length()].add(position == accepted, factor, _USUAL_MEMORY)
        own.add(accepted < drafted, expected, _SEQUENCE_MEMORY)
        rate = _FIRST_MISS_RATE
        for index, usual in enumerate(self._usual):
            rate = self._miss_rates[index] = usual.rate(rate, _DEEPER_PRIOR if index else _FIRST_PRIOR)
