"""The interface of a drafter, and the drafters that need no model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import repeat

from ..engine.group import Group
from ..engine.row import Row

_WORTHLESS = 0.08  # a draft that is less likely than this never pays for its place in a pass


class Drafter(ABC):
    """A draft can only change the speed: each token is kept only if the model samples that same token."""

    name: str
    runs_a_model = False  # then drafting takes time, which is measured and weighed

    @abstractmethod
    def chances(self, row: Row, depth: int) -> list[float]:
        """For each of up to `depth` drafts, the chance that it and all before it are accepted."""

    @abstractmethod
    def propose(self, group: Group, depths: dict[int, int]) -> dict[int, list[int]]:
        """Up to so many drafts for each of these places in the group."""

    def learn(self, row: Row, drafted: int, accepted: int) -> None:
        return None


def compound(rates: Iterable[float]) -> list[float]:
    chances, chance = [], 1.0
    for rate in rates:
        if (chance := chance * rate) < _WORTHLESS:
            break
        chances.append(chance)
    return chances


class LookupDrafter(Drafter):
    name = "ngram"

    def chances(self, row: Row, depth: int) -> list[float]:
        if not row.lookup or row.lookup.rate(0) < _WORTHLESS:
            return []
        return compound(map(row.lookup.rate, range(depth)))

    def propose(self, group: Group, depths: dict[int, int]) -> dict[int, list[int]]:
        lookups = {place: group.rows[place].lookup for place in depths}
        return {place: lookup.guess(depths[place]) for place, lookup in lookups.items() if lookup}


class PredictionDrafter(Drafter):
    name = "prediction"

    def chances(self, row: Row, depth: int) -> list[float]:
        if not (prediction := row.prediction):
            return []
        runs = range(prediction.run, prediction.run + len(prediction.guess(depth)))
        return compound(min(0.97, (run + 0.5) / (run + 1.5)) for run in runs)

    def propose(self, group: Group, depths: dict[int, int]) -> dict[int, list[int]]:
        predictions = {place: group.rows[place].prediction for place in depths}
        return {place: each.guess(depths[place]) for place, each in predictions.items() if each}


class ForcedDrafter(Drafter):
    """What a grammar or a thinking budget leaves the model no choice about."""

    name = "forced"

    def chances(self, row: Row, depth: int) -> list[float]:
        expected = row.reply.expected_tokens()
        return compound(repeat(0.98, min(depth, len(expected)))) if expected else []

    def propose(self, group: Group, depths: dict[int, int]) -> dict[int, list[int]]:
        return {place: group.rows[place].reply.expected_tokens()[:depth] for place, depth in depths.items()}
