import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Generation, Message, RawText, Thinking, Tool
from support.formats import WIDTH, Outcome
from support.styles import STYLES, THINKERS

passages = st.text("ab <>/\né🤔.", max_size=12).map(lambda text: text.strip("\n"))


@settings(max_examples=40)
@given(thought=passages, answer=passages, tools=st.booleans(), random=st.randoms(use_true_random=True))
def test_any_thought_and_answer_split_anywhere(player, thought, answer, tools, random):
    for name in THINKERS:
        style = STYLES[name]
        script = style.thought.format(thought) + style.answer.format(answer) + style.end
        outcome = player(name).play(script, random, tools=(Tool("f"),) * tools)
        assert (outcome.reasoning, outcome.content, outcome.finish) == (thought, answer, "stop"), name
        assert all(piece.text and "\ufffd" not in piece.text for piece in outcome.pieces), name


@pytest.mark.parametrize("name", STYLES)
@settings(max_examples=12)
@given(data=st.data())
def test_any_tokens_end_in_sendable_pieces(player, name, data):
    markers = player(name).ids("".join(m for m in STYLES[name].family.markers if m != STYLES[name].end))
    words = player(name).ids('{"name": "f", "arguments": {}} to=functions.f call:f{<function=f>\n')
    tokens = st.sampled_from(markers) | st.sampled_from(words) | st.integers(0, WIDTH - 1)
    outcome = player(name).start(tools=(Tool("f"),), stop=("ab",))
    for token in data.draw(st.lists(tokens, max_size=40)):
        if not outcome.finish:
            outcome.push(token)
    outcome.pieces += outcome.reply.cut()
    assert outcome.finish
    assert all(piece.text.encode() or piece.channel is Channel.CALL_END for piece in outcome.pieces)


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_tokens_leave_out_the_markers(player, name):
    style = STYLES[name]
    script = style.thought.replace("\n{}\n", "\n{}" if name == "gemma4" else "{}").replace("{}\n", "{}")
    outcome = player(name).play(script.format("0123456789") + style.answer.format("42") + style.end)
    assert outcome.reply.reasoning_tokens == 10


@pytest.mark.parametrize("name", THINKERS)
def test_a_thought_cut_off_is_not_an_answer(player, name):
    outcome = player(name).play(STYLES[name].thought.partition("{}")[0] + "abc")
    assert (outcome.reasoning, outcome.content, outcome.finish) == ("abc", "", "length")


@pytest.mark.parametrize(
    ("script", "reasoning", "content"),
    [
        ("\n 12\n", "", "\n 12\n"),
        ("<think>a\x1b/think>x</think>ok", "a</think>x", "ok"),
        ("<think>a</think>Use <think> tags", "a", "Use <think> tags"),
        ("<think>a</think>\n\n</think>\n\n  b</think>c", "a", "  bc"),
        ("Done.<|endoftext|>Human:", "", "Done."),
    ],
)
def test_markers_count_only_where_the_format_allows(player, script, reasoning, content):
    outcome = player("qwen3").play(script + "<|im_end|>")
    assert (outcome.reasoning, outcome.content, outcome.finish) == (reasoning, content, "stop")


def test_with_thinking_off_the_answer_is_content(player):
    outcome = player("qwen3.6").play("12<|im_end|>", thinking=Thinking(False))
    assert (outcome.reasoning, outcome.content) == ("", "12")


@pytest.mark.parametrize("name", ["qwen3", "qwen3-spelt", "ministral", "mistral"])
def test_a_tag_in_the_question_opens_no_thought(player, name):
    messages = (Message("user", "Hi <think>"), Message("user", "[THINK]"))
    assert player(name).play("12" + STYLES[name].end, messages=messages).content == "12"


@pytest.mark.parametrize(
    ("name", "end"),
    [("glm4.5", "<|user|>"), ("glm4.5", "<|observation|>"), ("llama", "<|eom_id|>"), ("gemma4", "<turn|>")],
)
def test_undeclared_end_tokens(player, name, end):
    outcome = player(name).play(f"hi{end}x")
    assert (outcome.content, outcome.finish) == ("hi", "stop")


def test_each_token_tells_its_channel(player):
    outcome, channels = player("qwen3").start(), []
    for token in player("qwen3").ids("<think>1</think>\n\n2 3<|im_end|>"):
        outcome.push(token)
        channels.append(outcome.reply.channel)
    assert channels == [None, Channel.REASONING, None, None, *[Channel.CONTENT] * 3, None]


def test_all_of_a_raw_completion_is_content(player):
    outcome = Outcome(player("qwen3").frontend.prepare(Generation(RawText("a<think>")), 100).new_reply())
    for token in player("qwen3").ids(" b\n</think>\n\nc<|im_end|>"):
        outcome.push(token)
    assert (outcome.content, outcome.finish) == (" b\n</think>\n\nc", "stop")


@given(
    text=st.text("ab\né", max_size=16),
    stops=st.lists(st.text("ab\né", min_size=1, max_size=4), min_size=1, max_size=3),
    random=st.randoms(use_true_random=True),
)
def test_stop_strings_match_across_tokens(player, text, stops, random):
    outcome = player("qwen3").play(text + "<|im_end|>", random, stop=tuple(stops), tools=(Tool("f"),))
    expected, matched = text, None
    for end in range(len(text), 0, -1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            matched = max(found, key=len)
            expected = text[: end - len(matched)]
    assert (outcome.content, outcome.reply.stop_string, outcome.finish) == (expected, matched, "stop")


def test_stop_strings_apply_to_content_only(player):
    call = STYLES["qwen3"].call("f", {"a": "X"})
    outcome = player("qwen3").play(f"<think>aXb</think>{call}cXd", stop=("X",), tools=(Tool("f"),))
    assert (outcome.reasoning, outcome.calls, outcome.content) == ("aXb", [("f", {"a": "X"})], "c")


def test_held_text_is_sent_at_the_limit(player):
    outcome = player("qwen3").play("one ST", stop=("STOP",))
    assert (outcome.content, outcome.finish) == ("one ST", "length")
