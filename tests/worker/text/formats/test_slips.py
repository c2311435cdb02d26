"""Slips that trained models make. A plain one is repaired, and any other never looks like a whole call."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxd.protocol.errors import RequestError
from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Tool
from support.styles import STYLES

STRING = {"type": "string"}
PROPERTIES = {
    "a": STRING,
    "b": STRING,
    "list": {"type": "array"},
    "map": {"type": "object"},
    "n": {"type": "integer"},
}
TOOLS = (Tool("f", "", {"properties": PROPERTIES}), Tool("g", "", {"properties": PROPERTIES}))
CALL = '{"name":"f","arguments":{"a":"1"}}'


def play(player, name, written, **request):
    style = STYLES[name]
    return player(name).play(style.thought.format("Hm.") + written + style.end, **{"tools": TOOLS} | request)


def xml(inner):
    return f"<tool_call>\n<function=f>\n{inner}\n</function>\n</tool_call>"


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        ("qwen3.6", xml("<parameter=a>\n1\n<parameter=b>\n2\n</parameter>"), {"a": "1", "b": "2"}),
        ("qwen3.6", xml("<parameter=a>\n1\n</parameter>\n<parameter=b>\n2"), {"a": "1", "b": "2"}),
        ("qwen3.6", xml("<parameter=a>\n1\n</parameter>\nb>\n2\n</parameter>"), {"a": "1", "b": "2"}),
        ("qwen3.6", xml("<parameter=a>\n1\n"), {"a": "1"}),
        ("qwen3.6", xml("<parameter=a\n1\n</parameter>"), {"a": "1"}),
        ("qwen3.6", xml("<parameter=a\n1</parameter>"), {"a": "1"}),
        ("qwen3.6", xml("<parameter=a>\n1\n</parameter>\n<parameter=n\n2\n</parameter>"), {"a": "1", "n": 2}),
        ("qwen3.6", xml("<parameter=a\n1\n<parameter=b\n2\n</parameter>"), {"a": "1", "b": "2"}),
        ("qwen3.6", xml("<parameter=a>\n1\n</parameter>").replace("=f>", "=f"), {"a": "1"}),
        ("qwen3.6", xml('<parameter="a">\n1\n</parameter>'), {"a": "1"}),
        ("qwen3.6", xml("<parameter=list>\n['x', 'y']\n</parameter>"), {"list": ["x", "y"]}),
        ("qwen3.6", xml("<parameter=map>\n{'k': None,}\n</parameter>"), {"map": {"k": None}}),
        ("qwen3.6", "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</tool_call>", {"n": 1}),
        ("gemma4", '<|tool_call>call:f{map:{"mode": "fast"}}<tool_call|>', {"map": {"mode": "fast"}}),
        ("gemma4", "<|tool_call>call:f{a:'x'}<tool_call|>", {"a": "x"}),
        ("gemma4", 'call:f{a:<|"|>x<|"|>}<tool_call|>', {"a": "x"}),
        ("glm4.7", "<tool_call>f<arg_key>a</arg_key>x</arg_value></tool_call>", {"a": "x"}),
        ("glm4.5", "<tool_call>f\n<arg_key>a</arg_key>\nx</arg_value>\n</tool_call>", {"a": "x"}),
        ("glm4.7", "<tool_call>f<arg_key>a<arg_value>x</arg_value></tool_call>", {"a": "x"}),
        ("glm4.7", "f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>", {"a": "x"}),
        ("qwen3", tagged('{"name":"f","a":"a.py"}'), {"a": "a.py"}),
        ("qwen3", tagged('{"name":"f","arguments":{"a":"1"},"b":"2"}'), {"a": "1", "b": "2"}),
        (
            "qwen3",
            tagged("{'name': 'f', 'arguments': {'a': 'it\\'s \"x\"', 'n': None,}}"),
            {"a": 'it\'s "x"', "n": None},
        ),
        ("qwen3", tagged('{"name":"f","arguments":{"a":"\\d+"}}'), {"a": "\\d+"}),
        ("qwen3", tagged('{"name":"f","arguments":{"a":"1"}'), {"a": "1"}),
        ("qwen3", tagged('{"name":"f","arguments":{"a":"1"}}}'), {"a": "1"}),
        ("qwen3", '{"name":"f","arguments":{"a":"1"}}\n</tool_call>', {"a": "1"}),
        ("ministral", '[TOOL_CALLS]f{"a":"1"}', {"a": "1"}),
        ("python", '<|calls|>[f(a="""x\n"y" """, list=(1, 2))]<|/calls|>', {"a": 'x\n"y" ', "list": [1, 2]}),
        ("harmony", '<|channel|>commentary to=functions.f {"a":"1"}', {"a": "1"}),
        ("qwen3.6", xml("<parameter=a>\n1\n</a>\n<parameter=n>\n2\n</n>"), {"a": "1", "n": 2}),
        ("qwen3.6", xml("<parameter=a>\n1\n</parameter\n<parameter=b>\n2\n</param>"), {"a": "1", "b": "2"}),
        ("qwen3.6", xml("<parameter=a>\n<a>1</a>"), {"a": "<a>1</a>"}),
        ("qwen3.6", xml("<parameter=a>\n1</div>"), {"a": "1</div>"}),
        ("glm4.7", "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_key></tool_call>", {"a": "x"}),
        ("qwen3.6", tagged(CALL), {"a": "1"}),
        ("glm4.7", tagged(CALL), {"a": "1"}),
        ("qwen3", tagged(f"[{CALL}]"), {"a": "1"}),
        ("qwen3", tagged(f"```json\n{CALL}\n```"), {"a": "1"}),
        ("qwen3", tagged(f"{{{CALL}}}"), {"a": "1"}),
        ("qwen3", tagged(f'{{"type": "function", "function": {CALL}}}'), {"a": "1"}),
        ("qwen3", tagged(tagged(CALL)), {"a": "1"}),
        ("qwen3", f"<tool_call>\n{CALL}\n<tool_call>", {"a": "1"}),
        ("qwen3", tagged('{"name":"functions.f","input":{"a":"1"}}'), {"a": "1"}),
        ("qwen3", tagged('{"name":"f","arguments":""}'), {}),
        ("python", '<|calls|>f(a="\\0\\1011\\\n\\a")<|/calls|>', {"a": "\0A1\a"}),
    ],
)
def test_a_plain_slip_is_repaired(player, name, written, arguments):
    outcome = play(player, name, written)
    assert (outcome.calls, outcome.content, outcome.finish) == ([("f", arguments)], "", "tool_calls")


def test_a_call_without_its_opening_tag_follows_text(player):
    outcome = play(
        player, "qwen3.6", "Ok.\n" + xml("<parameter=a>\n1\n</parameter>").removeprefix("<tool_call>\n")
    )
    assert (outcome.content, outcome.calls) == ("Ok.", [("f", {"a": "1"})])


@pytest.mark.parametrize("name", ["qwen3", "qwen3.6"])
def test_several_calls_between_one_pair_of_markers_are_all_made(player, name):
    calls = [("f", {"a": "1"}), ("g", {}), ("f", {"n": 2})]
    outcome = play(player, name, STYLES[name].calls(*calls).replace("</tool_call>\n<tool_call>\n", ""))
    assert (outcome.calls, outcome.content) == (calls, "")


@pytest.mark.parametrize("gap", [" ", "\n"])
def test_a_header_with_no_end_keeps_its_channel(player, gap):
    script = f"<|channel|>analysis{gap}Hm<|end|><|start|>assistant<|channel|>final{gap}Yes<|return|>"
    outcome = player("harmony").play(script)
    assert (outcome.reasoning, outcome.content) == ("Hm", "Yes")


def test_a_strict_call_without_its_opening_tag_is_checked(player):
    written = xml("<parameter=n>\nmany\n</parameter>").removeprefix("<tool_call>\n")
    outcome = play(
        player, "qwen3.6", written, tools=(Tool("f", "", {"properties": PROPERTIES}, strict=True),)
    )
    with pytest.raises(RequestError, match="'type' at /n"):
        outcome.check()


def test_the_last_channel_of_a_header_counts(player):
    script = "<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm<|return|>"
    for tools in (TOOLS, ()):
        outcome = player("harmony").play(script, tools=tools)
        assert (outcome.reasoning, outcome.content) == ("Hm", "")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", tagged('{"name":"f","arguments":{"a": "print("hi")"}}')),
        ("qwen3", tagged('{"name":"f","arguments":{"a": "1"}}, "b": "2"}')),
        ("qwen3", tagged('{"name":"f","arguments":{"a": "1"}, "unknown": 2}')),
        ("qwen3", tagged('{"name":"f","arguments":{"a": "1", "a": "2"}}')),
        ("qwen3", tagged('{"name":"f","arguments":{"a": "C:\\dir\\new"}}')),
        ("qwen3", tagged('{"name":"f","arguments":{"map": {"x": 1, "n": 2}}')),
        ("qwen3", tagged('{"name":"f","arguments":{"a": "1"}, "arguments":{"b": "2"}}')),
        ("qwen3", tagged('{"name":"f","arguments":{"a": "1"}, "name": "Bob"}')),
        ("qwen3", tagged('{"name":"f","id": 7}')),
        ("glm4.7", "<tool_call>f<arg_key>a</arg_key></tool_call>"),
        ("qwen3", 'It looks like {"name":"f","arguments":{"a":"1"}}'),
        ("qwen3.6", "Write <function=other>\n</function>\n</tool_call>"),
        ("qwen3.6", xml("<parameter=a>\n1\n</parameter>\n<parameter=a>\n2\n</parameter>")),
        ("qwen3.6", xml('<parameter=a>\n1\n</parameter>\n<parameter name="b">\n2\n</parameter>')),
        ("compound-tags", STYLES["compound-tags"].calls(("f", {"a": "1"})).replace("<|open|>arg", "arg")),
        ("mistral", '[TOOL_CALLS]fabcdefgh0[ARGS]{"a": "1"}'),
        ("ministral", '[TOOL_CALLS]f[ARGS]{"a": "1"}, "b": "2"}'),
        ("harmony", '<|channel|>commentary to=functions.f<|message|>{"a": "x"} y"}'),
    ],
)
def test_any_other_slip_is_text(player, name, written):
    outcome = play(player, name, written)
    assert (outcome.text(Channel.CALL_NAME), outcome.finish) == ("", "stop")
    assert outcome.content.endswith(STYLES[name].visible(written)[-12:])


@pytest.mark.parametrize("name", ["qwen3", "qwen3.6", "gemma4", "numbered"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_valid_call_beside_a_malformed_one_can_be_run(player, name, order):
    style = STYLES[name]
    broken = style.call("g", {"n": 1, "b": "@"}).replace("@", '" x')
    broken = broken.replace("<parameter=n>", "<parameter=b>").replace("n:1", "n:?")
    written = style.between_calls.join([style.call("f", {"a": "1"}), broken][::order])
    outcome = play(player, name, style.section.replace("{}", written))
    assert (outcome.calls, outcome.finish) == ([("f", {"a": "1"})], "tool_calls")
    assert outcome.text(Channel.CALL_NAME) == "f"


@pytest.mark.parametrize("name", STYLES)
def test_a_reply_ends_wherever_its_second_call_is_abandoned(player, name):
    written = STYLES[name].calls(("f", {"a": "1"}), ("g", {}))
    for marker in MARKER.finditer(written, len(STYLES[name].calls(("f", {"a": "1"})))):
        outcome = play(player, name, written[: marker.start()])
        assert outcome.calls[:1] == [("f", {"a": "1"})] or (outcome.finish == "stop" and outcome.content)


@pytest.mark.parametrize("name", ["qwen3.6", "typed-tags", "nested-tags", "compound-tags"])
def test_a_value_never_takes_in_the_next_call_to_its_tool(player, name):
    written = STYLES[name].calls(("f", {"a": "1"}), ("f", {"a": "2"}))
    for marker in MARKER.finditer(written):
        outcome = play(player, name, written[: marker.start()] + written[marker.end() :])
        assert all(arguments in ({"a": "1"}, {"a": "2"}) for _, arguments in outcome.calls), marker


@pytest.mark.parametrize("name", ["qwen3.6", "glm4.5", "typed-tags"])
def test_a_value_that_shows_a_call_keeps_every_byte(player, name):
    style = STYLES[name]
    example = f"Write:\n{style.calls(('g', {'b': 'x', 'n': 1}))}\nor:\n{style.calls(('g', {}))}\n"
    outcome = play(player, name, style.calls(("f", {"a": example, "n": 2})))
    assert (outcome.calls, outcome.content) == ([("f", {"a": example, "n": 2})], "")


def test_json_arguments_keep_their_spelling(player):
    arguments = '{ "a" :\t"\\u00e9\\/",\n"n": 1.50e+400 }'
    outcome = play(player, "qwen3", tagged(f'{{"name": "f", "arguments": {arguments}}}'))
    assert outcome.text(Channel.CALL_ARGUMENTS) == arguments


def test_arguments_nest_up_to_a_limit(player):
    def written(depth):
        return tagged(f'{{"name": "f", "arguments": {{"list": {"[" * depth}{"]" * depth}}}}}')

    assert play(player, "qwen3", written(255)).finish == "tool_calls"
    with pytest.raises(RequestError, match="nest over 256"):
        play(player, "qwen3", written(300))


# Each value is a word of its own, so one that is lost, cut or merged shows.
WHOLE = {"a": "alpha beta", "b": "gamma", "n": 12345, "list": ["delta", "eps"], "map": {"k": "zeta"}}
REQUIRED = {"properties": PROPERTIES | {"list": {"type": "array", "items": STRING}}}
MARKER = re.compile(r'<\|"\|>|<[^<>\n]*>|\[[A-Z_]+\]|["\'{}\[\](),]')


@settings(max_examples=60)
@given(
    keys=st.lists(st.lists(st.sampled_from(list(WHOLE)), unique=True, max_size=3), min_size=1, max_size=2),
    damage=st.sampled_from(["drop", "drop", "quotes", "cut", "abandon"]),
    random=st.randoms(use_true_random=True),
)
def test_a_damaged_call_is_never_whole_with_less_in_it(player, keys, damage, random):
    calls = [(tool, {key: WHOLE[key] for key in some}) for tool, some in zip("fg", keys, strict=False)]
    tools = tuple(Tool(tool, "", REQUIRED | {"required": list(arguments)}) for tool, arguments in calls)
    for name, style in STYLES.items():
        written, end, limit = style.calls(*calls), style.end, None
        marker = random.choice(list(MARKER.finditer(written)))
        if damage == "drop":
            written = written[: marker.start()] + written[marker.end() :]
        elif damage == "quotes":
            written = re.sub('<\\|"\\|>|"', "'", written, count=random.choice([0, 1, 2, 3]))
        elif damage == "abandon":
            written = written[: marker.start()]
        script = style.thought.format("Hm.") + written + end
        if damage == "cut":
            limit = random.randrange(len(player(name).ids(script)))
        outcome = player(name).play(script, limit=limit, tools=tools)
        for tool, arguments in outcome.calls:
            meant = dict(calls).get(tool, {})
            # An abandoned call may lack what was never written.
            kept = {key: value for key, value in meant.items() if damage != "abandon" or key in arguments}
            assert keeps(arguments, kept), (name, written, arguments)
        if len(outcome.calls) < len([p for p in outcome.pieces if p.channel is Channel.CALL_NAME]):
            with pytest.raises(json.JSONDecodeError):
                json.loads(outcome.text(Channel.CALL_ARGUMENTS))


def keeps(arguments, meant):
    """Damage inside an unquoted array or object leaves a string, which must hold all of its words."""

    def same(value, other):
        words = re.findall(r"\w+", json.dumps(other))
        return value == other or (
            isinstance(other, list | dict) and all(w in json.dumps(value) for w in words)
        )

    return arguments.keys() == meant.keys() and all(same(arguments[key], meant[key]) for key in meant)
