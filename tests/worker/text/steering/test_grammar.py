import datetime
import decimal
import json
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mlxd.protocol.errors import Fault, RequestError
from mlxd.protocol.generation import Constraint, Message, Thinking, Tool
from support.formats import WIDTH, allowed_tokens
from support.grammars import closed, finished, obeys, schema
from support.styles import STYLES, THINKERS

OK = closed(ok={"type": "boolean"})
RICH = closed(
    city={"enum": ["Oslo", "東京"]},
    code={"type": "string", "pattern": "^[a-z]{2}\\d$"},
    note={"type": "string", "minLength": 1, "maxLength": 5},
    day={"type": "string", "format": "date"},
    days={"type": "integer", "minimum": 1, "maximum": 9},
    tags={"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
    unit={"anyOf": [{"const": "C"}, {"type": "null"}]},
    extra={"type": "boolean"},
) | {
    "$defs": {
        "tag": closed(on={"type": "boolean"}, next={"anyOf": [{"$ref": "#/$defs/tag"}, {"type": "null"}]})
    }
}
RICH["required"].remove("extra")
RICH_ARGUMENTS = {
    "city": "東京",
    "code": "ab1",
    "note": " é\n",
    "day": "2024-02-29",
    "days": 3,
    "tags": [{"on": True, "next": {"on": False, "next": None}}],
    "unit": None,
}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: Annotated[list["Dog"], pydantic.Field(max_length=1)]


class Record(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    when: datetime.date
    id: pydantic.UUID4
    other: uuid.UUID | None
    price: decimal.Decimal
    path: Path
    pair: tuple[bool, Literal[1, 2]]
    counts: dict[Literal["a", "b"], bool]


ZOD = closed(
    email={
        "type": "string",
        "format": "email",
        "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
        r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
    },
    map={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
    maybe={"anyOf": [{"not": {}}, {"type": "boolean"}]},
) | {"$schema": "https://json-schema.org/draft/2020-12/schema"}


@pytest.mark.parametrize("name", STYLES)
def test_a_schema_holds_against_the_model(player, name):
    for outcome in finished(player(name), constraint=schema(RICH)):
        jsonschema.validate(json.loads(outcome.content), RICH)
        assert outcome.content.startswith("{") and outcome.content.endswith("}")


@pytest.mark.parametrize("name", THINKERS)
def test_the_grammar_starts_when_thinking_ends(player, name):
    style = STYLES[name]
    script = style.thought.format("Not JSON.") + style.answer.format(' {"ok": true}') + style.end
    outcome = obeys(player(name), script, constraint=schema(OK))
    assert (outcome.reasoning, outcome.content, outcome.finish) == ("Not JSON.", '{"ok": true}', "stop")


def test_schemas_as_pydantic_and_zod_write_them(player):
    record = Record(
        pet=Dog(kind="dog", friends=[Dog(kind="dog", friends=[])]),
        when="2024-05-01",
        id=uuid.UUID(int=5, version=4),
        other=None,
        price="1.50",
        path="a/b",
        pair=(True, 2),
        counts={"b": True},
    ).model_dump_json()
    assert obeys(player("llama"), record, constraint=schema(Record.model_json_schema())).content == record
    value = '{"email": "a.b@c.org", "map": {"x": true}, "maybe": false}'
    assert obeys(player("llama"), value, constraint=schema(ZOD)).content == value
    for outcome in finished(player("llama"), constraint=schema(ZOD), limit=3000):
        jsonschema.validate(json.loads(outcome.content), ZOD)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.6-spelt", "harmony"])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (Constraint("regex", r"\d{2}/[a-c]"), r"\d{2}/[a-c]"),
        (Constraint("regex", r"\n x"), r"\n x"),
        (Constraint("choice", '["a", "ab", "\\"é"]'), 'a|ab|"é'),
        (Constraint("lark", 'start: "<" start ">" | "x"'), "<*x>*"),
        (Constraint("lark", '?start: "::=" d\nd: "0".."9"'), "::=[0-9]"),
        (Constraint("lark", 'root ::= "y" [0-9]'), "y[0-9]"),
    ],
)
def test_patterns_choices_and_grammars(player, name, constraint, pattern):
    for outcome in finished(player(name), constraint=constraint):
        assert re.fullmatch(pattern, outcome.content)


@pytest.mark.parametrize("prefix", ["", "{", '{"ok":'])
@pytest.mark.parametrize("blank", [" ", "\n", "\t"])
def test_white_space_is_bounded(player, prefix, blank):
    outcome = obeys(player("llama"), prefix, constraint=schema(OK))
    (token,) = player("llama").ids(blank)
    while token in allowed_tokens(outcome.reply):
        outcome.push(token)
        assert len(outcome.tokens) < 60


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_any_end_token_ends_a_complete_value(player, end):
    outcome = obeys(player("qwen3"), "12" + end, constraint=schema({"type": "integer"}))
    assert (outcome.content, outcome.finish) == ("12", "stop")


def test_no_control_token_inside_a_value(player):
    outcome = obeys(player("qwen3"), '"a', constraint=schema({"type": "string"}))
    assert not set(player("qwen3").ids("".join(STYLES["qwen3"].family.markers))) & set(
        allowed_tokens(outcome.reply)
    )


def test_the_only_continuation_is_offered_as_drafts(player):
    outcome = obeys(player("llama"), "x", constraint=Constraint("regex", "x123456[ab]"))
    assert player("llama").frontend.detokenize(outcome.reply.expected_tokens()) == "123456"


def test_a_grammar_carries_on_from_a_prefill(player):
    messages = (Message("user", "Hi"), Message("assistant", '{"ok":'))
    outcome = obeys(player("qwen3"), " true}", constraint=schema(OK), messages=messages, continue_last=True)
    assert (outcome.content, outcome.finish) == (" true}", "stop")
    with pytest.raises(RequestError, match="does not fit"):
        player("qwen3").start(constraint=schema({"type": "array"}), messages=messages, continue_last=True)


def nested(depth):
    return {"type": "null"} if depth == 0 else {"type": "array", "items": nested(depth - 1)}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        (schema({"type": "string", "pattern": "("}), "/pattern"),
        (schema({"$ref": "https://schemas.invalid/a.json"}), "not valid"),
        (schema({"properties": dict.fromkeys(map(str, range(1001)), True)}), "1000 properties"),
        (schema({"$ref": "#/$defs/missing"}), "missing"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (schema({"$ref": "#"}), "cannot be enforced"),
        (schema(nested(100)), "too deep"),
        (Constraint("json_schema", "[" * 50_000), "nested too deeply"),
        (schema({"description": "x" * 300_000}), "too large"),
        (schema([]), "must be an object"),
        (Constraint("regex", "("), "regular expression"),
        (Constraint("choice", "[]"), "empty"),
        (Constraint("lark", "start: missing"), "missing"),
        (Constraint("lark", 'start: "a" <|im_start|>'), "special tokens"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(player, constraint, cause):
    with pytest.raises(RequestError, match=cause):
        player("qwen3").start(constraint=constraint)


# A model that knows nothing takes too long to stumble on the closing tags of several tokens.
@pytest.mark.parametrize("name", [name for name in STYLES if not name.endswith("-tags")])
def test_a_required_call_holds_against_the_model(player, name):
    tools = (Tool("rich", "", RICH), Tool("rich_2", "", OK))
    for outcome in finished(player(name), tools=tools, tool_choice="required", limit=1200):
        assert (outcome.content, outcome.finish) == ("", "tool_calls")
        for tool, arguments in outcome.calls:
            jsonschema.validate(arguments, RICH if tool == "rich" else OK)
    for outcome in finished(
        player(name), tools=tools, tool_choice="required", required_tool="rich", limit=1200
    ):
        ((tool, arguments),) = outcome.calls
        assert tool == "rich"
        jsonschema.validate(arguments, RICH, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("request_", [{"tool_choice": "required"}, {}, {"constraint": schema(OK)}])
def test_the_grammar_allows_a_call_as_the_model_writes_it(player, name, request_):
    style = STYLES[name]
    loose = Tool("loose", "", {"properties": {"a": {"type": "string"}, "b": {"type": "array"}}})
    for call in (("rich", RICH_ARGUMENTS), ("loose", {"a": "x\n<y>\n", "b": [1, "y"]}), ("none", {})):
        script = style.thought.format("Hm.") + style.calls(call) + style.end
        outcome = obeys(
            player(name), script, tools=(Tool("rich", "", RICH, True), loose, Tool("none")), **request_
        )
        assert (outcome.calls, outcome.content, outcome.finish) == ([call], "", "tool_calls")


@pytest.mark.parametrize("name", STYLES)
def test_strict_tools_leave_the_answer_free(player, name):
    style, tools = STYLES[name], (Tool("f", "", OK, True),)
    for answer, request in (('{"name": "x"} <b>', {}), ('{"ok": true}', {"constraint": schema(OK)})):
        script = style.thought.format("Hm.") + style.answer.format(answer) + style.end
        outcome = obeys(player(name), script, tools=tools, **request)
        assert (outcome.content, outcome.finish) == (answer, "stop")


@pytest.mark.parametrize("name", STYLES)
def test_a_strict_tool_holds_once_the_model_calls_it(player, name):
    style = STYLES[name]
    script = style.thought.format("Hm.") + style.calls(("f", {"wrong": 1})) + style.end
    with pytest.raises(AssertionError):
        obeys(player(name), script, tools=(Tool("f", "", OK, True),))


@pytest.mark.parametrize("text", ['{"parameters": {}, "name": "f"}', '{ "name" : "f", "parameters": {}}'])
def test_a_bare_call_cannot_pass_for_free_text(player, text):
    with pytest.raises(AssertionError):
        obeys(player("llama"), text, tools=(Tool("f", "", OK, True),))


@pytest.mark.parametrize("name", ["qwen3", "qwen3.6", "glm4.7", "gemma4", "ministral"])
@pytest.mark.parametrize(
    "request_",
    [{}, {"tool_choice": "required"}, {"constraint": schema(OK), "parallel_tool_calls": False}],
)
def test_only_valid_calls_may_end_an_unclosed_thought(player, name, request_):
    style, tools = STYLES[name], (Tool("f", "", OK, True),)
    thought = style.thought.partition("{}")[0] + "Hm."
    right, wrong = style.calls(("f", {"ok": True})), style.calls(("f", {"wrong": 1}))
    outcome = obeys(player(name), thought + right + style.end, tools=tools, **request_)
    assert (outcome.reasoning, outcome.calls, outcome.finish) == ("Hm.", [("f", {"ok": True})], "tool_calls")
    for written in (wrong, wrong + right, right + wrong, right + "x"):
        outcome = obeys(player(name), thought + written, tools=tools, **request_)
        assert player(name).ids(style.end)[0] not in allowed_tokens(outcome.reply)


def test_a_tool_schema_is_refused_only_when_it_must_be_enforced(player):
    tools = (Tool("f", "", closed(tags={"$ref": "#/$defs/missing"})),)
    assert player("qwen3").start(tools=tools, thinking=Thinking()).reply.allowed() is None
    player("qwen3").start(tools=tools, constraint=schema(OK))
    with pytest.raises(RequestError, match=r"the tool 'f'.*missing"):
        player("qwen3").start(tools=tools, tool_choice="required")


KEYWORDS = [
    "type",
    "properties",
    "required",
    "items",
    "prefixItems",
    "anyOf",
    "allOf",
    "oneOf",
    "$ref",
    "enum",
]
KEYWORDS += [
    "const",
    "format",
    "pattern",
    "minLength",
    "maxItems",
    "additionalProperties",
    "propertyNames",
    "a",
]
nonsense = st.recursive(
    st.sampled_from(
        [None, True, False, -1, 2, 0.5, "", "#", "#/properties/a", "string", "array", "object", "/("]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.6", "gemma4"])
@settings(max_examples=20)
@given(value=st.dictionaries(st.sampled_from(KEYWORDS), nonsense, max_size=3))
@example(value={"anyOf": {"anyOf": None, "type": "string"}})
def test_any_schema_is_enforced_or_refused(player, name, value):
    try:
        outcome = player(name).start(tools=(Tool("f", "", closed(a=value)),), tool_choice="required")
    except RequestError as refusal:
        assert refusal.fault is Fault.INVALID_REQUEST
    else:
        assert len(allowed_tokens(outcome.reply)) < WIDTH


@pytest.mark.parametrize("name", ["qwen3.6", "gemma4"])
def test_references_cannot_blow_up_a_grammar(player, name):
    levels = {f"n{n}": {"anyOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 4} for n in range(25)} | {"n25": False}
    tool = Tool("f", "", closed(a={"$ref": "#/$defs/n0"}) | {"$defs": levels})
    with pytest.raises(RequestError, match="too large"):
        player(name).start(tools=(tool,), tool_choice="required")
