import random
from types import SimpleNamespace

import pytest

from mlxd.worker.speculation.costs import Pace
from mlxd.worker.speculation.drafter import Drafter, compound
from mlxd.worker.speculation.lookup import Lookup
from mlxd.worker.speculation.prediction import PredictedText, Prediction
from mlxd.worker.speculation.speculator import Speculator


def follow(prompt, reply):
    tokens = list(prompt)
    lookup = Lookup(tokens)
    for token in reply:
        tokens.append(token)
        lookup.observe()
    return lookup


def test_lookup_finds_a_passage_anywhere_in_a_long_prompt():
    rng = random.Random(0)
    prompt = [rng.randrange(200) for _ in range(100_000)]
    starts = [rng.randrange(99_000) for _ in range(20)]
    found = [follow(prompt, prompt[at : at + 10]).guess(8) == prompt[at + 10 : at + 18] for at in starts]
    assert all(found)


def test_lookup_continues_a_loop_in_the_reply():
    assert follow([9], [1, 2, 3, 1, 2]).guess(7) == [3, 1, 2, 3, 1, 2, 3]


def test_lookup_learns_that_its_guesses_are_poor():
    rng = random.Random(1)
    lookup = follow([1], [rng.randrange(300) for _ in range(2000)])
    assert lookup.rate(0) < 0.05


@pytest.mark.parametrize(
    "edit",
    [lambda t: [*t[:30], 900, *t[31:]], lambda t: [*t[:30], 900, 901, *t[30:]], lambda t: t[:10] + t[45:]],
    ids=["replaced", "inserted", "deleted"],
)
def test_a_prediction_finds_its_place_again(edit):
    expected = list(range(100))
    prediction, reply = Prediction(PredictedText(expected)), edit(expected)[:-5]
    for token in reply:
        prediction.observe(token)
    assert prediction.guess(9) == expected[-5:]
    assert prediction.accepted == len(set(reply) & set(expected)) == 100 - prediction.rejected


class Steady(Drafter):
    name = "steady"

    def __init__(self, rate):
        self._rate = rate

    def chances(self, row, depth):
        return compound([self._rate] * depth)

    def propose(self, group, depths):
        return {place: [0] * depth for place, depth in depths.items()}


def settled_depths(rate, seconds, rows=1):
    """The depths of the last passes on a machine where a pass of so many tokens takes `seconds(tokens)`."""
    speculator, rng, depths = Speculator([Steady(rate)]), random.Random(2), []
    group = SimpleNamespace(rows=[SimpleNamespace(speculate=True, remaining=999)] * rows, pace=Pace())
    for step in range(400):
        depths.append(max((depth for _, depth in speculator.plan(group, 24).values()), default=0))
        drift = (1 + step / 200) * rng.uniform(0.97, 1.03)
        speculator.costs.observe(group.pace, rows, depths[-1] + 1, drift * seconds(rows * (depths[-1] + 1)))
    return sorted(depths[200:])


def test_depth_follows_acceptance_and_cost():
    def flat_to_16(tokens):
        return max(1, tokens / 16)

    assert settled_depths(0.9, flat_to_16)[100] >= 11
    assert 1 <= settled_depths(0.9, flat_to_16, rows=8)[100] <= 5
    assert settled_depths(0.05, flat_to_16)[-1] == 0
    assert settled_depths(0.8, lambda tokens: tokens)[-10] == 0  # no token is free, so no draft can pay
