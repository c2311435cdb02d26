import random
from array import array
from types import SimpleNamespace

import pytest

from mlxd.protocol.generation import Chat, Message
from mlxd.worker.engine.scheduler.drafters import NgramDrafter
from mlxd.worker.engine.speculation.line_numbers import UnnumberedLines
from mlxd.worker.engine.speculation.prediction import Prediction


class Followed:
    """As much of a sequence as the lookup reads, after the drafter has followed its reply."""

    def __init__(self, prompt, reply, drafter=None, unnumbered=()):
        self.tokens, self.request = array("I", prompt), SimpleNamespace(unnumbered=array("I", unnumbered))
        self.drafter = drafter or NgramDrafter()
        for token in reply:
            self.tokens.append(token)
            self.drafter.draft(self, 8)

    def guess(self, depth):
        self.drafter.draft(self, depth)
        return [each.token for each in self.drafter._lookups[self]._guesses]


def test_lookup_finds_a_passage_anywhere_in_a_long_prompt():
    rng = random.Random(0)
    prompt = [rng.randrange(200) for _ in range(100_000)]
    starts = [rng.randrange(99_000) for _ in range(20)]
    found = [Followed(prompt, prompt[at : at + 10]).guess(8) == prompt[at + 10 : at + 18] for at in starts]
    assert all(found)


def test_lookup_finds_a_distant_passage_among_very_common_tokens():
    digits = random.Random(0).choices(range(1, 3), k=100_000)
    assert Followed([*digits, 9], digits[500:530]).guess(8) == digits[530:538]


def test_lookup_continues_a_loop_in_the_reply():
    assert Followed([9], [1, 2, 3, 1, 2, 3, 1, 2]).guess(7) == [3, 1, 2, 3, 1, 2, 3]


def test_lookup_learns_that_its_guesses_are_poor():
    rng = random.Random(1)
    followed = Followed([1], [rng.randrange(300) for _ in range(2000)])
    assert followed.guess(1) and not followed.drafter.draft(followed, 1)


def test_lookup_finds_a_copy_after_a_long_stretch_with_no_repeats():
    file = list(range(100, 160))
    assert Followed(file, [*range(1000, 9000), *file[:25]]).guess(4) == file[25:29]


def test_lookup_resumes_just_past_an_edit():
    file = list(range(100, 140))
    assert Followed([*file, 121, 7, 8], [*file[:20], 900, 121]).guess(2) == [122, 123]
    assert Followed([*file, *range(500, 900), 121, 7, 8], [900, 121]).guess(1) == [7]


@pytest.mark.parametrize("layout", ["{:6}\t{}", "{:6}→{}", "{}:{}", "{:3} | {}", "{:05}| {}"])
def test_lookup_drafts_across_the_lines_of_a_numbered_file(layout):
    lines = ["def area(r):", "    pi = 3", "", "    return pi * r"]
    shown, bare = "\n".join(layout.format(*each) for each in enumerate(lines, 9)), "\n".join(lines).encode()
    unnumbered = UnnumberedLines(lambda text: list(text.encode())).tokens(Chat((Message("tool", shown),)))
    assert bytes(unnumbered.tolist()) == bare + b"\n"
    assert bytes(Followed(list(shown.encode()), bare[:15], None, unnumbered).guess(8)) == bare[15:23]


def test_what_is_learnt_by_token_passes_only_to_one_who_has_the_whole_text():
    prompt, probe = list(range(1000, 1020)), [50, 5, 6, 51, 5]

    def chance_after(secret, knows):
        """Of 6 after 5, once another sequence has seen `secret` go on in many ways."""
        reply = [token for other in range(200, 210) for token in (other, secret, other + 100)]
        known = [token for other in range(200, 210) for token in (other, 5, other + 100)] * knows
        later = Followed([*prompt, *known, *probe], [], drafter := Followed(prompt, reply).drafter)
        later.guess(1)
        return drafter._lookups[later]._guesses[0].rate

    assert chance_after(5, knows=False) == pytest.approx(chance_after(8, knows=False), abs=1e-4)
    assert chance_after(5, knows=True) < 0.9 * chance_after(8, knows=True)


@pytest.mark.parametrize(
    "edit",
    [lambda t: [*t[:30], 900, *t[31:]], lambda t: [*t[:30], 900, 901, *t[30:]], lambda t: t[:10] + t[45:]],
    ids=["replaced", "inserted", "deleted"],
)
def test_a_prediction_finds_its_place_again(edit):
    expected = list(range(100))
    prediction, reply = Prediction(expected), edit(expected)[:-5]
    for token in reply:
        prediction.observe(token)
    assert prediction.guess(9) == expected[-5:]
    assert prediction.accepted == len(set(reply) & set(expected)) == 100 - prediction.rejected
