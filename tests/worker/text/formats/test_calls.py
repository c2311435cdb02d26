import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Thinking, Tool
from support.styles import STYLES, THINKERS

WEATHER = Tool(
    "weather", "", {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
)
TOOLS = (WEATHER,)
OSLO = ("weather", {"city": "Oslo"})

PARTLY_SPELT = ("typed-tags", "nested-tags")

HAZARDS = ["</tool_call>", "<tool_call>", "</think>", "</parameter>", "\n</parameter>\n", "</function>"]
HAZARDS += [
    "</arg_value>",
    "<tool_call|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|message|>",
    "\n",
    " ",
    '"',
    "\\",
    "}",
]
HAZARDS += ["null", "12", "true", "é", "🤔"]
strings = st.lists(st.sampled_from(HAZARDS) | st.text(max_size=4), max_size=6).map("".join)
keys = st.text("abc_-1é", min_size=1, max_size=5)
scalars = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(-1e30, 1e30) | strings
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)
TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def reply(style, *calls, text=""):
    return style.thought.format("Hm.") + text + style.calls(*calls) + style.end


def is_ambiguous(arguments):
    """Unquoted values cannot hold the whole end of a call, and Gemma's and harmony's "\\x1b" is ours."""
    text = "".join(json.dumps(arguments).replace("\\n", "").split())
    return any(
        end in text for end in ("</parameter></function></tool_call>", "</arg_value></tool_call>", "u001b")
    )


@settings(max_examples=35)
@given(
    calls=st.lists(
        st.dictionaries(keys, values, max_size=3).filter(lambda a: not is_ambiguous(a)),
        min_size=1,
        max_size=2,
    ),
    random=st.randoms(use_true_random=True),
)
def test_any_call_split_anywhere_parses_back(player, calls, random):
    named = [(f"tool_{index}", arguments) for index, arguments in enumerate(calls)]
    tools = tuple(
        Tool(
            tool,
            "",
            {"properties": {k: {"type": TYPE_NAMES.get(type(v), "null")} for k, v in arguments.items()}},
        )
        for tool, arguments in named
    )
    for name, style in STYLES.items():  # drawing the calls costs more than playing them
        if name == "nested-tags" and any(isinstance(v, dict | list) for call in calls for v in call.values()):
            continue  # its nested values take their types from a schema, which these tools lack
        outcome = player(name).play(reply(style, *named), random, tools=tools)
        assert (outcome.calls, outcome.content, outcome.finish) == (named, "", "tool_calls"), name


@pytest.mark.parametrize("name", STYLES)
def test_a_call_cut_anywhere_is_never_whole(player, name):
    script = reply(STYLES[name], OSLO)
    whole = player(name).play(script, tools=TOOLS)
    ended_at = None
    for limit in range(1, len(whole.tokens)):
        outcome = player(name).play(script, limit=limit, tools=TOOLS)
        assert outcome.finish == "length"
        assert outcome.calls in ([], [OSLO])
        ended_at = ended_at or (outcome.calls and limit)
        if name not in ("qwen3-spelt", "qwen3.6-spelt", "llama", "cdata", "messages", *PARTLY_SPELT):
            assert not outcome.content.strip()
    closing = player(name).ids(STYLES[name].section.partition("{}")[2])
    assert not ended_at or ended_at >= len(whole.tokens) - len(closing) - 3


@pytest.mark.parametrize("name", STYLES)
def test_arguments_stream_as_they_are_written(player, name):
    script = reply(STYLES[name], ("weather", {"city": "x" * 300}))
    outcome = player(name).play(script, limit=250, tools=TOOLS)
    assert outcome.text(Channel.CALL_NAME) == "weather"
    assert outcome.text(Channel.CALL_ARGUMENTS).count("x") > 100


@pytest.mark.parametrize("name", STYLES)
def test_a_call_that_the_model_abandons_shows_as_text(player, name):
    style = STYLES[name]
    script = reply(style, ("weather", {"city": "Oslo@"})).partition("@")[0] + style.end
    outcome = player(name).play(script, tools=TOOLS)
    assert (outcome.calls, outcome.finish) == ([], "stop")
    assert "weather" in outcome.content and "Oslo" in outcome.content


@pytest.mark.parametrize("name", STYLES)
def test_only_one_call_when_parallel_calls_are_off(player, name):
    outcome = player(name).play(reply(STYLES[name], OSLO, OSLO), tools=TOOLS, parallel_tool_calls=False)
    assert (outcome.calls, outcome.finish) == ([OSLO], "tool_calls")


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("request_", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_no_call_unless_one_may_be_made(player, name, request_):
    outcome = player(name).play(reply(STYLES[name], OSLO), **request_)
    assert (outcome.calls, outcome.finish) == ([], "stop")
    assert "Oslo" in outcome.content


@pytest.mark.parametrize(
    "name", [name for name in STYLES if not STYLES[name].bare and name != "compound-tags"]
)
def test_text_before_a_call(player, name):
    gap = "\n" if STYLES[name].family.bos is None else ""
    outcome = player(name).play(reply(STYLES[name], OSLO, text="Checking." + gap), tools=TOOLS)
    assert (outcome.content, outcome.calls) == ("Checking.", [OSLO])


@pytest.mark.parametrize(
    "name", [name for name in THINKERS if not STYLES[name].bare and name != "compound-tags"]
)
@pytest.mark.parametrize("after", ["", " and so on"])
def test_a_call_mentioned_in_a_thought_is_reasoning(player, name, after):
    style = STYLES[name]
    thought = "I could " + style.calls(OSLO) + after
    outcome = player(name).play(style.thought.format(thought) + "No." + style.end, tools=TOOLS)
    assert (outcome.reasoning, outcome.content, outcome.calls) == (style.visible(thought), "No.", [])


@pytest.mark.parametrize(
    "name", [name for name in THINKERS if not STYLES[name].bare and name != "compound-tags"]
)
def test_calls_that_end_an_unclosed_thought_are_calls(player, name):
    style = STYLES[name]
    script = style.thought.partition("{}")[0] + "Look it up." + style.calls(OSLO) * 2 + style.end
    outcome = player(name).play(script, tools=TOOLS)
    assert (outcome.reasoning, outcome.calls, outcome.finish) == ("Look it up.", [OSLO] * 2, "tool_calls")
    single = player(name).play(script, tools=TOOLS, parallel_tool_calls=False)
    assert (single.calls, single.finish) == ([OSLO], "tool_calls")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", "<tool_call>\nweather(Oslo)\n</tool_call>"),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"arguments": {}}\n</tool_call>'),
        ("qwen3", "Use the <tool_call> tag."),
        ("qwen3.6", "<tool_call>\n<parameter=city>\nOslo\n</tool_call>"),
        ("gemma4", "<|tool_call>call:weather{city:Oslo}<tool_call|>"),
        ("ministral", "[TOOL_CALLS]weather[ARGS]city=Oslo"),
        ("llama", '{"name": "Alice", "age": 3}'),
        ("llama", ' {"city": "Oslo"} and more'),
        ("llama", "<|python_tag|>print(1)"),
    ],
)
def test_what_is_no_call_comes_out_as_written(player, name, written):
    style = STYLES[name]
    outcome = player(name).play(style.thought.format("") + written + style.end, tools=TOOLS)
    assert (outcome.content, outcome.calls, outcome.finish) == (style.visible(written), [], "stop")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'),
        ("qwen3.6", "</think><tool_call><function=weather><parameter=city>Oslo</parameter></function>"),
        ("gemma4", '<|tool_call>call:weather{ <|"|>city<|"|> : <|"|>Oslo<|"|> }<tool_call|>'),
        ("harmony", ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'),
        ("harmony", '<|channel|>analysis to=functions.weather<|message|>{"city": "Oslo"}<|call|>'),
        (
            "llama",
            '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}<|eom_id|>',
        ),
    ],
)
def test_variations_that_models_write(player, name, written):
    outcome = player(name).play(written + STYLES[name].end, tools=TOOLS)
    assert (outcome.content, outcome.calls, outcome.finish) == ("", [OSLO], "tool_calls")


def test_a_raw_newline_in_a_json_string_is_escaped(player):
    script = '<tool_call>{"name": "weather", "arguments": {"city": "a\nb"}}</tool_call><|im_end|>'
    assert player("qwen3").play(script, tools=TOOLS).calls == [("weather", {"city": "a\nb"})]


def test_a_harmony_preamble_is_content(player):
    script = "<|channel|>commentary<|message|>Checking.<|end|><|start|>assistant" + STYLES["harmony"].call(
        *OSLO
    )
    outcome = player("harmony").play(script + "<|call|>", tools=TOOLS)
    assert (outcome.content, outcome.calls) == ("Checking.", [OSLO])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "01234", "01234"),
        ({"type": "string"}, "\n  x \n", "\n  x \n"),
        ({"type": "integer"}, " 3 ", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': 1", "{'a': 1"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"type": {"not": "a type"}}, '"quoted"', '"quoted"'),
        (True, "false", False),
    ],
)
def test_unquoted_values_take_the_schemas_type(player, schema, written, value):
    tool = Tool("f", "", {"properties": {"x": schema}, "$defs": {"code": {"enum": ["1", "2"]}}})
    script = STYLES["qwen3.6"].call("f", {"x": written}) + "<|im_end|>"
    assert player("qwen3.6").play(script, tools=(tool,), thinking=Thinking(False)).calls == [
        ("f", {"x": value})
    ]
