"""A costly pattern, grammar or schema is refused with its cause, and harms no later request."""

import itertools
import json
import re
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from mlxd.protocol.cancellation import run_cancellable
from mlxd.protocol.errors import RequestError
from mlxd.protocol.generation import Constraint, Message, Tool
from mlxd.worker.text.output import grammar_cache
from mlxd.worker.text.steering import grammar
from mlxd.worker.text.steering.patterns import with_portable_patterns
from mlxd.worker.text.steering.rewrite import Strength, enforceable
from mlxd.worker.text.steering.sources import as_lark
from mlxd.worker.text.steering.strings import rewrite_string, string_patterns
from support.formats import allowed_tokens
from support.grammars import closed, obeys, schema
from support.styles import STYLES


def rules(count, body, last):
    return "".join(f"\nr{n}: {body.format(f'r{n + 1}')}" for n in range(count)) + f"\nr{count}: {last}"


COSTLY = {
    "optional parts": (Constraint("regex", "a?" * 12_000), "4000 optional"),
    "optional parts in a schema": (schema(closed(a={"pattern": "a?" * 12_000})), "4000 optional"),
    # A scan that took time in the square of these would be refused as too complex.
    "open brackets": (schema({"type": "string", "pattern": "[" * 200_000}), "not valid at /pattern"),
    "open strings": (Constraint("lark", '"\\' * 100_000), "cannot be enforced"),
    "a stack overflow": (Constraint("lark", "start: r0" + rules(15_000, "{0}", '"a"')), "too complex"),
    "a cost after the start": (Constraint("regex", "[bc]{9}a{1000000000}"), "too complex"),
}


@pytest.mark.parametrize("case", COSTLY)
def test_a_costly_grammar_is_refused_before_the_reply(player, case):
    constraint, cause = COSTLY[case]
    with pytest.raises(RequestError, match=cause):
        player("llama").start(constraint=constraint)
    assert obeys(player("llama"), case, constraint=Constraint("choice", json.dumps([case]))).content == case


def test_compiling_ends_at_its_limit_of_time(player, monkeypatch):
    child = grammar_cache._CHILD
    monkeypatch.setattr(child, "_limits", child._limits._replace(cpu_seconds=0.001))
    with pytest.raises(RequestError, match="compiling it takes more than"):
        player("llama").start(constraint=COSTLY["a cost after the start"][0])


@pytest.mark.parametrize("option", ["", '\n%llguidance {"no_forcing": false}'])
def test_a_mask_does_not_write_out_the_text_that_a_lark_grammar_forces(player, option):
    # The trial's replies end before the text. It has 16,000 letters, and each further rule would double them.
    source = "start: /[bc]{60}/ r0" + rules(4, "{0} {0}", f'"{"a" * 1000}"') + option
    outcome = obeys(player("llama"), "b" * 60 + "a" * 10, constraint=Constraint("lark", source))
    assert outcome.reply.expected_tokens() == []
    assert {player("llama").frontend.token_bytes(token)[:1] for token in allowed_tokens(outcome.reply)} == {
        b"a"
    }


def test_a_grammar_is_not_compiled_for_a_request_that_has_ended(player):
    (ended := threading.Event()).set()
    with pytest.raises(CancelledError):
        run_cancellable(lambda: player("llama").start(constraint=Constraint("regex", "never")), ended)


def test_a_reply_that_breaks_the_lexer_harms_no_other(player):
    constraint = Constraint("regex", "secret-word[bc]{60}a{1000000000}|[^s]x|y[bc]{9}")
    beside = obeys(player("llama"), "yb", constraint=constraint)
    masked = obeys(player("llama"), "yc", constraint=constraint)
    allowed_tokens(masked.reply)  # its next step is to consume a token, and the other's to compute a mask
    with pytest.raises(RequestError, match="cannot be followed any further: it is too complex"):
        outcome = obeys(player("llama"), "secret-word", constraint=constraint)
        while not outcome.finish:
            outcome.push(int(allowed_tokens(outcome.reply)[0]))
    assert obeys(player("llama"), "yx", constraint=constraint).content == "yx"
    for token in player("llama").ids("b" * 8):
        for outcome in (beside, masked):
            assert token in allowed_tokens(outcome.reply)
            outcome.push(token)
    assert (beside.content, masked.content) == ("y" + "b" * 9, "yc" + "b" * 8)
    assert beside.finish == masked.finish == "stop"


@pytest.fixture
def letters(monkeypatch):
    """Starts a reply to a regex, with small lexers. Tokens 0 to 2 are a, b and c."""
    monkeypatch.setattr(grammar, "LEXER_STATES", 3000)
    monkeypatch.setattr(grammar, "_SMALL_LEXER_STATES", 300)
    monkeypatch.setattr(grammar, "_SHORT_REPLY_TOKENS", 10)
    table = [b"a", b"b", b"c", b"\xc3", b"\xe4", b"\xe4\xb8", b"\xf1", b"\xf1\x80", b"."]
    compiler = grammar.Compiler(
        table, frozenset(), frozenset({8}), frozenset(), lambda text: [byte - ord("a") for byte in text]
    )
    return lambda regex: compiler.grammar([f"start: /{regex}/"], "").start()


def follow(reply, tokens):
    for token in tokens:
        allowed = reply.mask()[0] >> token & 1
        reply.consume(token, in_thought=False)
        assert allowed


def test_a_long_reply_outlives_the_lexers_that_its_masks_fill(letters):
    reply = letters("[^b]{0,2000}b")
    first = reply._origins
    follow(reply, [0] * 2000 + [1])
    assert reply.complete and reply._origins is not first


def test_replies_that_all_break_a_lexer_fill_only_one_large_one(letters, monkeypatch):
    made, real = [], grammar.compiled
    monkeypatch.setattr(grammar, "compiled", lambda *args: made.append(args[-1]) or real(*args))
    *crowd, beside = [letters("ba{1000000000}|c[ab]c") for _ in range(5)]
    for reply in crowd:
        with pytest.raises(RequestError, match="too complex"):
            follow(reply, [1, 0, 0])
    assert made[0] == 3000 and set(made[1:]) == {300}
    follow(beside, [2, 0, 2])
    assert beside.complete


def test_a_grammar_whose_start_fills_a_small_lexer_is_replayed_on_a_large_one(letters, monkeypatch):
    monkeypatch.setattr(grammar, "_SHORT_REPLY_TOKENS", 1000)
    breaker, beside = [letters("a{500}(ba{1000000000}|c)") for _ in range(2)]
    with pytest.raises(RequestError, match="cannot be followed any further"):
        follow(breaker, [0] * 500 + [1, 0, 0])
    follow(beside, [0] * 500 + [2])
    assert beside.complete


def test_an_agents_next_turn_compiles_nothing(player, monkeypatch):
    constraint = Constraint("regex", "again|anew")
    assert obeys(player("llama"), "again", constraint=constraint).content == "again"
    monkeypatch.delattr(grammar, "compiled")
    assert obeys(player("llama"), "anew", constraint=constraint).content == "anew"


def test_requests_that_come_together_share_one_grammar(player, monkeypatch):
    calls = []
    for module, name in ((grammar, "compiled"), (grammar_cache, "_write")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real: calls.append(real) or real(*args))
    llama, constraint = player("llama"), Constraint("regex", "one|other")
    with ThreadPoolExecutor(4) as threads:
        outcomes = list(threads.map(lambda _: llama.start(constraint=constraint), range(4)))
    assert len(calls) == 2
    for outcome, word in zip(outcomes, ["one", "other"] * 2, strict=True):
        for token in llama.ids(word):
            outcome.push(token)
        assert (outcome.content, outcome.finish) == (word, "stop")


def test_a_grammar_that_slows_down_with_every_token_ends_its_reply(player, monkeypatch):
    monkeypatch.setattr(grammar, "time", time)  # 5,000 letters take cubic time, too long for any machine
    monkeypatch.setattr(grammar, "_CREDIT_SECONDS", 0.05)
    monkeypatch.setattr(grammar, "_PREFILL_SECONDS", 0.05)
    monkeypatch.setattr(grammar, "_SECONDS_PER_TOKEN", 0.001)
    constraint = Constraint("lark", 'start: s "."\ns: s s | /[a-z]/')
    with pytest.raises(RequestError, match="1 ms for each token"):
        obeys(player("llama"), "q" * 5000, constraint=constraint)
    messages = (Message("user", "Hi"), Message("assistant", "q" * 5000))
    with pytest.raises(RequestError, match="too slow for the assistant message"):
        player("llama").start(constraint=constraint, messages=messages, continue_last=True)


def test_a_requests_choices_share_its_time_for_masks(monkeypatch):
    compiler = grammar.Compiler([b"a", b"b", b"."], frozenset(), frozenset({2}), frozenset(), lambda _: [0])
    request = compiler.grammar(["start: /[ab]+/"], "")
    choices, clock = [request.start() for _ in range(8)], itertools.count(step=0.1)
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    for choice in choices:
        choice.mask()
    with pytest.raises(RequestError, match="50 ms for each token"):
        choices[0].consume(0, in_thought=False)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.6"])
def test_an_agents_long_lists_are_still_taken(player, name):
    cities = [f"city {n * 7919}" for n in range(900)]
    tools = [Tool(f"t{n}", "", closed(**{f"k{n}": {"type": "string"}})) for n in range(300)]
    tools.append(Tool("f", "", closed(a={"enum": cities}, b={"oneOf": [{"const": n} for n in range(600)]})))
    call, style = ("f", {"a": cities[-1], "b": 599}), STYLES[name]
    script = style.thought.format("") + style.calls(call) + style.end
    assert obeys(player(name), script, tools=tuple(tools), tool_choice="required").calls == [call]


atoms = st.sampled_from(["a", "b", ".", r"\d", "[ab]", "[^a]", "[[a]", r"[\]-]", r"\[", r"\(", "[(|)]", "]"])


def patterns(*wrappers):
    def grow(inner):
        wrapped = st.builds(str.format, st.sampled_from(["({})*", "({})?", "(?:{}){{2}}", *wrappers]), inner)
        return wrapped | st.builds(
            str.join, st.sampled_from(["", "|"]), st.lists(inner, min_size=2, max_size=2)
        )

    anchors = st.sampled_from(["{}", "^{}", "{}$", "^{}$", r"\A{}\Z"])
    return st.builds(str.format, anchors, st.recursive(atoms, grow, max_leaves=4))


@pytest.mark.filterwarnings("ignore:Possible nested set")
@settings(max_examples=150, derandomize=True)
@given(patterns("(?={})", "(?!{})", r"{}\b"), st.lists(st.text("ab1[](|-", max_size=3), max_size=8))
def test_a_rewritten_pattern_allows_all_that_it_did_and_no_more_if_exact(pattern, texts):
    rewritten = with_portable_patterns({"pattern": pattern})
    exact = rewrite_string(rewritten, look_aheads=True)
    wholes = [whole for part in (rewritten, *rewritten.get("allOf", ())) for whole in string_patterns(part)]
    for text in texts:
        wanted, allowed = bool(re.search(pattern, text)), all(re.fullmatch(each, text) for each in wholes)
        assert allowed == wanted if exact else allowed >= wanted


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.sampled_from([*'"\\/<#\n[](){}|a', "::=", "root", "start:", "(?=", "//"])).map("".join))
def test_any_text_is_converted_or_refused(text):
    try:
        assert isinstance(as_lark(Constraint("lark", text)), str)
    except RequestError as refusal:
        assert "grammar" in refusal.message
    rewritten = enforceable(with_portable_patterns({"pattern": text}), Strength.ALL).schema
    assert all(isinstance(each, str) for each in string_patterns(rewritten))


leaves = st.sampled_from(
    [
        True,
        False,
        {},
        {"type": "integer"},
        {"minimum": 1},
        {"const": 1},
        {"enum": [0, "a"]},
        {"required": ["a"]},
    ]
)
schemas = st.recursive(
    leaves,
    lambda inner: st.fixed_dictionaries(
        {},
        optional=dict.fromkeys(["not", "if", "then", "items"], inner)
        | dict.fromkeys(["oneOf", "allOf"], st.lists(inner, min_size=1, max_size=2))
        | dict.fromkeys(["properties", "dependentSchemas"], st.dictionaries(st.sampled_from("ab"), inner)),
    ),
    max_leaves=6,
)
VALUES = [None, 0, 1, 1.5, "a", [], [1], [0, "a"], {}, {"a": 1}, {"b": 0}, {"a": "a", "b": {"a": 0}}]


@settings(max_examples=150, derandomize=True)
@given(schemas.filter(lambda each: isinstance(each, dict)), st.sampled_from(Strength))
def test_a_rewritten_schema_allows_all_that_it_did_and_no_more_unless_loose(original, strength):
    enforced = enforceable(original, strength)
    before, after = Draft202012Validator(original), Draft202012Validator(enforced.schema)
    for value in VALUES:
        wanted, allowed = before.is_valid(value), after.is_valid(value)
        assert allowed >= wanted if enforced.loose else allowed == wanted
