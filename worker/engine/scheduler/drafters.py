"""Drafters, as the scheduler sees them: how likely their drafts are, and the drafts that need no network."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from itertools import accumulate, repeat, takewhile
from operator import mul
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...plan.spec import DrafterSpec
from ..sequence import Sequence
from ..speculation.ngram import FIRST_WEIGHTS, NgramLookup

WORTHLESS = 0.08  # a draft that is less likely than this never pays for its place in a pass
_CONVERSATIONS = 8  # whose lookups are kept for their next turns. Each holds about 10 bytes a token
_FORCED_RATE = 0.98  # the text is forced, but the model may split it into other tokens
_BEST_PREDICTION_RATE = 0.97  # however long a prediction has matched, an edit may come next


class Offer(NamedTuple):
    """What one drafter has for one sequence's next pass."""

    drafter: "DraftSource"
    tokens: list[int]  # none from a network, whose drafts the runner makes
    gains: list[float]  # for each depth, how many drafts are expected to be accepted


class DraftSource(ABC):
    """A draft can only change the speed: each token is kept only if the model samples that same token."""

    name: str
    network: DrafterSpec | None = None  # then the runner makes the drafts, which takes time
    drafted = accepted = 0  # tokens, since the model was loaded

    @abstractmethod
    def draft(self, sequence: Sequence, depth: int) -> Offer | None:
        """Catch up with the sequence's tokens, and offer up to `depth` more."""

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted

    def _offer(self, tokens: list[int], rates: Iterable[float]) -> Offer | None:
        """Each rate is the chance that a draft is accepted, if all before it are."""
        chances = takewhile(lambda chance: chance >= WORTHLESS, accumulate(rates, mul))
        gains = list(accumulate(chances))
        return Offer(self, tokens, gains) if gains else None


class NgramDrafter(DraftSource):
    name = "ngram"

    def __init__(self) -> None:
        self._weights = list(FIRST_WEIGHTS)
        self._lookups: WeakKeyDictionary[Sequence, NgramLookup] = WeakKeyDictionary()
        self._recent: deque[NgramLookup] = deque(maxlen=_CONVERSATIONS)  # the newest first

    def draft(self, sequence: Sequence, depth: int) -> Offer | None:
        if not (lookup := self._lookups.get(sequence)):
            lookup = NgramLookup(sequence.tokens, sequence.request.unnumbered, self._weights)
            if earlier := next(filter(lookup.continues, self._recent), None):
                lookup.by_token = earlier.by_token[:]
                self._recent.remove(earlier)
            self._lookups[sequence] = lookup
            self._recent.appendleft(lookup)
        guesses = lookup.search(depth, WORTHLESS)
        return self._offer([each.token for each in guesses], [each.rate for each in guesses])


class PredictionDrafter(DraftSource):
    name = "prediction"

    def draft(self, sequence: Sequence, depth: int) -> Offer | None:
        if not (prediction := sequence.prediction):
            return None
        tokens = prediction.guess(depth)
        # The chance that a run of matches goes on grows with its length: the rule of succession.
        runs = range(prediction.run, prediction.run + len(tokens))
        return self._offer(tokens, (min(_BEST_PREDICTION_RATE, (run + 0.5) / (run + 1.5)) for run in runs))


class ForcedDrafter(DraftSource):
    """Drafts the tokens that a grammar or a thinking budget will force."""

    name = "forced"

    def draft(self, sequence: Sequence, depth: int) -> Offer | None:
        tokens = sequence.reply.expected_tokens()[:depth]
        return self._offer(tokens, repeat(_FORCED_RATE, len(tokens))) if tokens else None
