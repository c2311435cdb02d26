import random
import string

import pytest

from mlxd.protocol.generation import Constraint, Thinking, Tool
from support.formats import allowed_tokens
from support.grammars import obeys
from support.styles import STYLES, THINKERS

PROMPTED = {"wrapped": "<|plan|>"}  # the openers that only the prompt writes


def digits(count):
    """One token each, and no loop."""
    return "".join(random.Random(0).choices(string.digits, k=count))


def endless(name, thought):
    return (
        STYLES[name].thought.partition("{}")[0].replace("<think>\n", "<think>") + thought + STYLES[name].end
    )


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_budget_is_exact(player, name, budget):
    text = digits(20)
    outcome = player(name).play(endless(name, text), thinking=Thinking(True, budget=budget))
    assert (outcome.reasoning, outcome.content, outcome.finish) == (text[:budget], text[budget:], "stop")
    assert outcome.reply.reasoning_tokens == budget


@pytest.mark.parametrize("name", THINKERS)
def test_a_thought_within_its_budget_is_left_alone(player, name):
    style = STYLES[name]
    script = style.thought.format("123") + style.answer.format(digits(30)) + style.end
    outcome = player(name).play(script, thinking=Thinking(True, budget=8, wrap_up="Enough."))
    assert (outcome.reasoning, outcome.tokens) == ("123", player(name).ids(script))


@pytest.mark.parametrize("name", THINKERS)
def test_the_wrap_up_comes_before_the_close(player, name):
    outcome = player(name).play(endless(name, "12345"), thinking=Thinking(True, budget=2, wrap_up=" Enough…"))
    assert (outcome.reasoning, outcome.content) == ("12 Enough…", "345")


@pytest.mark.parametrize("name", [name for name in THINKERS if name != "compound-tags"])
def test_a_closed_thought_stays_closed(player, name):
    style = STYLES[name]
    opener, closer = (
        endless(name, "@").partition("@")[0] or PROMPTED.get(name, "<think>"),
        style.thought.partition("{}")[2],
    )
    script = endless(name, "1234" + closer + opener + "56" + closer + style.answer.format("78"))
    outcome = player(name).play(script, thinking=Thinking(True, budget=2))
    assert outcome.reasoning == "12"
    assert outcome.content.replace("\n", "").replace("thought", "") == "345678"


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_off_holds_where_the_template_has_no_switch(player, name):
    outcome = player(name).play(endless(name, "123"), thinking=Thinking(False, wrap_up="Enough."))
    assert (outcome.reasoning, outcome.content) == ("", "123")


def test_the_close_waits_for_a_whole_character(player):
    outcome = player("qwen3.6").play("1🤔23<|im_end|>", thinking=Thinking(budget=2))
    assert (outcome.reasoning, outcome.content) == ("1🤔", "23")


def test_the_rest_of_a_forced_close_is_offered_as_drafts(player):
    harmony = player("harmony")
    outcome = harmony.start(thinking=Thinking(budget=1))
    for token in harmony.ids("<|channel|>analysis<|message|>1"):
        assert outcome.reply.allowed() is None and outcome.reply.expected_tokens() == []
        outcome.push(token)
    assert outcome.reply.expected_tokens() == harmony.ids(
        "<|end|><|start|>assistant<|channel|>final<|message|>"
    )


def test_harmony_may_call_after_a_forced_close(player):
    harmony = player("harmony")
    outcome = harmony.start(thinking=Thinking(budget=0), tools=(Tool("f"),))
    for token in harmony.ids(
        STYLES["harmony"].thought.format("") + STYLES["harmony"].call("f", {}) + "<|call|>"
    ):
        assert token in allowed_tokens(outcome.reply)
        outcome.push(token)
    assert outcome.calls == [("f", {})]


@pytest.mark.parametrize("name", THINKERS)
def test_a_grammar_follows_a_forced_close(player, name):
    thinking = Thinking(True, budget=3, wrap_up="So:")
    for seed in range(8):
        outcome = player(name).babble(seed, thinking=thinking, constraint=Constraint("regex", "[0-9]{3}"))
        assert outcome.content.isdigit() and len(outcome.content) == 3 and outcome.finish == "stop"
        assert "\ufffd" not in outcome.reasoning


def test_effort_is_a_budget_where_the_template_has_no_levels(player):
    script = endless("qwen3.6", digits(600))
    assert player("qwen3.6").play(script, thinking=Thinking(effort="minimal")).reply.reasoning_tokens == 512
    assert player("qwen3.6").play(script, thinking=Thinking(effort="high")).reply.reasoning_tokens == 600
    script = endless("harmony", digits(600))
    assert player("harmony").play(script, thinking=Thinking(effort="minimal")).reply.reasoning_tokens == 600


def steered(player, thought, budget=None, confidence=0.0, steering=True):
    thinking = Thinking(budget=budget, steering=steering)
    return player("qwen3.6").play(thought + "<|im_end|>", confidence=confidence, thinking=thinking).reasoning


@pytest.mark.parametrize(
    ("kept", "rest"),
    [
        ("x. " + digits(40) + "x.", " More."),
        (digits(40) + "x。", "次"),
        (digits(40) + "क्या।", " x"),
        (digits(40) + " 3.14x?", " x"),
        (digits(25) + "```\nx.\ny.\n```z!", " x"),
    ],
)
def test_steering_waits_for_the_end_of_a_sentence(player, kept, rest):
    assert steered(player, kept + rest, budget=30) == kept


def test_an_armed_close_does_not_wait_for_ever(player):
    assert len(steered(player, digits(300), budget=100)) == 164
    assert len(steered(player, digits(300), budget=10)) == 30
    assert steered(player, digits(10), budget=0) == ""
    assert len(steered(player, digits(2100) + "7" * 200)) <= 2100 + 66


def test_confidence_arms_the_close(player):
    text = digits(420) + "x." + digits(20) + "y." + digits(100)
    assert steered(player, text, confidence=0.95) == text[:444]
    assert steered(player, text, confidence=0.94) == text
    assert steered(player, text, confidence=1.0, steering=False) == text


def test_a_loop_arms_the_close(player):
    text = "Wait, let me check the sum again. " * 20
    kept = steered(player, text)
    assert kept.endswith("again.") and 3 <= kept.count("Wait") <= 4
    assert steered(player, text, steering=False) == text


def test_a_thought_that_arms_nothing_is_never_cut(player):
    assert len(steered(player, digits(2500))) == 2500


@pytest.mark.parametrize(
    ("name", "budget", "script", "written"),
    [
        ("instructed", 3, "<think>\n12", "<think>\n12\n</think>\n"),
        ("instructed", 3, "<think>\n1\n", "<think>\n1\n</think>\n"),
        ("instructed", 0, "<think>", "<think>\n\n</think>\n"),
        ("qwen3.6", 0, "", "\n</think>\n\n"),
        ("glm4.7", 2, "12", "12</think>"),
        ("gemma4", 1, "<|channel>thought\n1", "<|channel>thought\n1\n<channel|>"),
        ("messages", 1, " to=self<|body|>1", " to=self<|body|>1<|eom|><|start|>assistant to=user<|body|>"),
    ],
)
def test_a_forced_close_has_the_familys_own_spacing(player, name, budget, script, written):
    outcome = obeys(player(name), script, thinking=Thinking(True, budget=budget))
    while len(allowed := allowed_tokens(outcome.reply)) == 1:
        outcome.push(int(allowed[0]))
    assert player(name).frontend.detokenize(outcome.tokens) == written
