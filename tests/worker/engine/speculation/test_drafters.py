import random
from array import array

import pytest

from mlxd.worker.engine.speculation.ngram import NgramLookup, PromptNgrams
from mlxd.worker.engine.speculation.prediction import PredictedText, Prediction


def follow(prompt, reply):
    tokens = array("I", prompt)
    lookup = NgramLookup(tokens, PromptNgrams(tokens))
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
