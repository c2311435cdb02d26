"""Drafters, as the scheduler sees them: how likely their drafts are, and the drafts that need no network."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from itertools import repeat
from weakref import WeakKeyDictionary

from ...plan.spec import DrafterSpec
from ..sequence import Sequence
from ..speculation.ngram import FIRST_WEIGHTS, NgramLookup
from .acceptance import Acceptance, Misses

_WORTHLESS = 0.08  # a draft that is less likely than this never pays for its place in a pass
_CONVERSATIONS = 8  # whose lookups are kept for their next turns. Each holds about 10 bytes a token
_FORCED_RATE = 0.98  # the text is forced, but the model may split it into other tokens
_BEST_PREDICTION_RATE = 0.97  # however long a prediction has matched, an edit may come next


class DraftSource(ABC):
    """A draft can only change the speed: each token is kept only if the model samples that same token."""

    name: str
    network: DrafterSpec | None = None  # then the runner makes the drafts, which takes time
    drafted = accepted = 0  # tokens, since the model was loaded

    def follow(self, sequence: Sequence, depth: int) -> None:  # noqa: B027
        """Catch up with the sequence's tokens. It comes before `chances` and `propose`, which only read."""

    @abstractmethod
    def chances(self, sequence: Sequence, depth: int) -> list[float]:
        """For each of up to `depth` drafts, the chance that it and all before it are accepted."""

    @abstractmethod
    def propose(self, sequence: Sequence, depth: int) -> list[int] | int:
        """Up to `depth` drafts, or how many the runner is to make."""

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted


def compound(rates: Iterable[float]) -> list[float]:
    """Turn each draft's own rate into the chance that it and all before it are accepted."""
    chances, chance = [], 1.0
    for rate in rates:
        if (chance := chance * rate) < _WORTHLESS:
            break
        chances.append(chance)
    return chances


class NgramDrafter(DraftSource):
    name = "ngram"

    def __init__(self) -> None:
        self._weights = list(FIRST_WEIGHTS)
        self._lookups: WeakKeyDictionary[Sequence, NgramLookup] = WeakKeyDictionary()
        self._recent: deque[NgramLookup] = deque(maxlen=_CONVERSATIONS)  # the newest first

    def follow(self, sequence: Sequence, depth: int) -> None:
        if not (lookup := self._lookups.get(sequence)):
            lookup = NgramLookup(sequence.tokens, sequence.request.unnumbered, self._weights)
            if earlier := next(filter(lookup.continues, self._recent), None):
                lookup.by_token = earlier.by_token[:]
                self._recent.remove(earlier)
            self._lookups[sequence] = lookup
            self._recent.appendleft(lookup)
        lookup.follow(depth, _WORTHLESS)

    def chances(self, sequence: Sequence, depth: int) -> list[float]:
        return compound([each.rate for each in self._lookups[sequence].guesses[:depth]])

    def propose(self, sequence: Sequence, depth: int) -> list[int]:
        return [each.token for each in self._lookups[sequence].guesses[:depth]]


class PredictionDrafter(DraftSource):
    name = "prediction"

    def chances(self, sequence: Sequence, depth: int) -> list[float]:
        if not (prediction := sequence.prediction):
            return []
        # The chance that a run of matches goes on grows with its length: the rule of succession.
        runs = range(prediction.run, prediction.run + len(prediction.guess(depth)))
        return compound(min(_BEST_PREDICTION_RATE, (run + 0.5) / (run + 1.5)) for run in runs)

    def propose(self, sequence: Sequence, depth: int) -> list[int]:
        return sequence.prediction.guess(depth) if sequence.prediction else []


class ForcedDrafter(DraftSource):
    """Drafts the tokens that a grammar or a thinking budget will force."""

    name = "forced"

    def chances(self, sequence: Sequence, depth: int) -> list[float]:
        expected = sequence.reply.expected_tokens()
        return compound(repeat(_FORCED_RATE, min(depth, len(expected)))) if expected else []

    def propose(self, sequence: Sequence, depth: int) -> list[int]:
        return sequence.reply.expected_tokens()[:depth]


class NetworkDrafter(DraftSource):
    def __init__(self, spec: DrafterSpec) -> None:
        self.name, self.network = spec.name, spec
        self._max_depth, self._acceptance = spec.max_depth, Acceptance(spec.max_depth)
        self._misses: WeakKeyDictionary[Sequence, Misses] = WeakKeyDictionary()

    def chances(self, sequence: Sequence, depth: int) -> list[float]:
        rates = self._acceptance.rates(self._misses.get(sequence, Misses()), min(depth, self._max_depth))
        # A first draft is always on offer, so that exploration can find that a poor drafter has become good.
        return compound(max(rate, _WORTHLESS) for rate in rates)

    def propose(self, sequence: Sequence, depth: int) -> int:
        return depth

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        super().learn(sequence, drafted, accepted)
        self._acceptance.learn(self._misses.setdefault(sequence, Misses()), drafted, accepted)
