"""Shapes of schema that pydantic, zod and MCP servers write, in each way of writing arguments."""

import asyncio
import enum
import uuid
from itertools import cycle
from typing import Annotated

import pydantic
import pytest

from mlxd.protocol.errors import RequestError
from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Tool
from mlxd.protocol.validation import check
from support.grammars import closed, obeys
from support.styles import STYLES

FORMATS = ["qwen3", "qwen3.6", "glm4.7", "gemma4", "python", "nested-tags"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


def model(annotation):
    return pydantic.create_model("Arguments", x=(annotation, ...)).model_json_schema()


def tagged(kind):
    return closed(n=INTEGER, kind={"type": "string", "const": kind})


PAIR = closed(a=INTEGER, b=INTEGER) | {"required": []}
CONDITION = closed(kind={"enum": ["a", "b"]}, n=INTEGER) | {
    "required": ["kind"],
    "if": {"properties": {"kind": {"const": "a"}}},
    "then": {"required": ["n"]},
}

# The arguments' schema, a value of `x` that it allows, and one that it does not.
CASES = {
    "long string": (closed(x=STRING | {"maxLength": 100}), "a </p>\n", "a" * 101),
    "enum keys": (model(dict[Size, int]), {"large": 1}, {"huge": 1}),
    "uuid keys": (model(dict[uuid.UUID, int]), {str(uuid.UUID(int=1)): 1}, {"1": 1}),
    "short keys": (model(dict[Annotated[str, pydantic.Field(max_length=2)], int]), {"ab": 1}, {"abc": 1}),
    "zod union": (
        closed(x={"oneOf": [tagged("a"), tagged("b")]}),
        {"n": 1, "kind": "b"},
        {"n": 1, "kind": "c"},
    ),
    "one or many": (closed(x={"oneOf": [INTEGER, {"type": "array", "items": INTEGER}]}), [1], [True]),
    "titled choices": (
        closed(x=STRING | {"oneOf": [{"const": "a", "title": "A"}, {"const": "b"}]}),
        "b",
        "c",
    ),
    "draft 7 tuple": (closed(x={"type": "array", "items": [STRING, INTEGER]}), ["a", 1], [1, "a"]),
    "zod duration": (closed(x=STRING | {"format": "duration", "pattern": ZOD_DURATION}), "PT5M", "P"),
    "int64": (closed(x=INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}), -(10**18), 10**19),
    "set of choices": (model(set[Size]), ["large", "small"], ["large", "large"]),
    "dependency": (closed(x=PAIR | {"dependencies": {"a": ["b"]}}), {"a": 1, "b": 2}, {"a": 1}),
    "either key": (
        closed(x=PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}),
        {"b": 1},
        {"a": 1, "b": 1},
    ),
    "not both": (closed(x=PAIR | {"not": {"required": ["a", "b"]}}), {"a": 1}, {"a": 1, "b": 1}),
    "condition": (closed(x=CONDITION), {"kind": "b"}, {"kind": "a"}),
    "password": (closed(x=STRING | {"pattern": r"^(?=.*\d)[a-z\d]{3}$"}), "a1b", "abc"),
    "anchored branches": (closed(x=STRING | {"pattern": "^a|b$"}), "ac", "cc"),
    "python pattern": (closed(x=STRING | {"pattern": r"\A{[\w-.]+}\Z"}), "{a-b.c}", "{a b}"),
    "pointer": (closed(x=STRING | {"format": "json-pointer"}), "/a/b", "a"),
    "openapi": (closed(x={"$ref": "#/components/n"}) | {"components": {"n": INTEGER}}, 1, True),
    "double": (closed(x={"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}), 2.5, -1),
}


def call(player, name, parameters, value):
    style = STYLES[name]
    script = style.thought.format("") + style.calls(("f", {"x": value})) + style.end
    return obeys(player(name), script, tools=(Tool("f", "", parameters),), tool_choice="required")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_a_schema_allows_its_values_and_no_others(player, name, case):
    parameters, right, wrong = CASES[case]
    assert call(player, name, parameters, right).calls == [("f", {"x": right})]
    with pytest.raises(AssertionError):
        call(player, name, parameters, wrong)


# These are checked on the finished value: the schema of `x`, a right value, a wrong one, and its keyword.
CHECKED = {
    "set": (model(set[str])["properties"]["x"], ["a", "b"], ["a", "a"], "uniqueItems"),
    "overlap": ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, 1, "oneOf"),
    "look-around": (STRING | {"pattern": r"^(?!test)\w+(?<!_)$"}, "ab", "testab", "pattern"),
    "javascript pattern": (STRING | {"pattern": r"^(?!-)[\w-.[]+$"}, "a-[", "-a", "pattern"),
    "discriminator": (
        {"oneOf": [closed(a=INTEGER), PAIR], "discriminator": {"propertyName": "a"}},
        {"b": 1},
        {"a": 1},
        "oneOf",
    ),
    "back-reference": (STRING | {"pattern": r"^(.)\1$"}, "aa", "ab", "pattern"),
    "contains": ({"type": "array", "items": INTEGER, "contains": {"const": 1}}, [2, 1], [2], "contains"),
    "regex": (STRING | {"format": "regex"}, "a+", "(", "format"),
    "not": (STRING | {"not": {"enum": ["root"]}}, "me", "root", "not"),
}


@pytest.mark.parametrize(("case", "name"), list(zip(CHECKED, cycle(FORMATS), strict=False)))
def test_what_no_grammar_says_is_checked_on_the_finished_value(player, case, name):
    value_schema, right, wrong, keyword = CHECKED[case]
    outcome = call(player, name, closed(x=value_schema), right)
    assert outcome.calls == [("f", {"x": right})]
    outcome.check()
    with pytest.raises(RequestError, match=f"the call of 'f' .* keyword '{keyword}' at /x"):
        call(player, name, closed(x=value_schema), wrong).check()


@pytest.mark.parametrize(
    ("name", "value_schema", "wrong"),
    [
        ("gemma4", STRING | {"enum": ["a", "abc"], "minLength": 2}, "a"),
        ("python", {"allOf": [closed(a=INTEGER), {"properties": {"b": INTEGER}}]}, {"a": 1, "b": 2}),
        ("qwen3.6", {"minimum": 3}, 1),
        ("glm4.7", {"anyOf": [STRING, INTEGER | {"minimum": 10}]}, 5),
    ],
)
def test_what_a_layouts_own_rules_let_through_is_checked(player, name, value_schema, wrong):
    with pytest.raises(RequestError, match=r"breaks the keyword .* at /x"):
        call(player, name, closed(x=value_schema), wrong).check()


@pytest.mark.parametrize("name", ["qwen3", "qwen3.6"])
def test_an_exact_grammar_needs_no_check(player, name):
    outcome = call(player, name, CASES["zod union"][0], {"n": 1, "kind": "a"})
    assert outcome.calls and not outcome.text(Channel.CHECK)


def test_one_tool_loosens_no_other(player):
    style, odd = (
        STYLES["qwen3.6"],
        Tool("odd", "", {"minProperties": 1, "patternProperties": {"a": {}, "b": {}}}),
    )
    request = {"tools": (odd, Tool("f", "", CASES["short keys"][0])), "tool_choice": "required"}
    assert obeys(player("qwen3.6"), "</think>" + style.call("odd", {"a": "1"}) + style.end, **request).calls
    with pytest.raises(AssertionError):
        obeys(player("qwen3.6"), "</think>" + style.call("f", {"x": {"abc": 1}}), **request)


def test_a_check_that_takes_too_long_is_an_error():
    twice = {"type": "array", "allOf": [{"items": {"$ref": "#"}}] * 2, "unevaluatedItems": False}
    with pytest.raises(RequestError, match="too costly"):
        asyncio.run(check("the answer", twice, "[" * 60 + "]" * 60))


@pytest.mark.parametrize("name", ["qwen3", "qwen3.6"])
def test_the_most_optional_properties_can_be_followed(player, name):
    parameters = {"properties": {f"p{n}": INTEGER for n in range(1000)}, "additionalProperties": False}
    arguments, style = {"p0": 1, "p999": 2}, STYLES[name]
    script = style.thought.format("") + style.call("f", arguments) + style.end
    outcome = obeys(player(name), script, tools=(Tool("f", "", parameters),), tool_choice="required")
    assert outcome.calls == [("f", arguments)]


def test_unquoted_values_under_a_pattern_keep_their_type(player):
    parameters = {"patternProperties": {"^x": STRING}, "additionalProperties": False}
    assert call(player, "qwen3.6", parameters, "12").calls == [("f", {"x": "12"})]


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_has_only_the_parameters_that_its_tool_lists(player, name):
    def forced(**rules):
        style, tool = STYLES[name], Tool("f", "", {"properties": {"x": STRING}} | rules)
        script = style.thought.format("") + style.calls(("f", {"x": "a", "y": "b"})) + style.end
        return obeys(player(name), script, tools=(tool,), tool_choice="required").calls

    for rules in ({"additionalProperties": STRING}, {"required": ["y"]}, {"properties": {}}):
        assert forced(**rules) == [("f", {"x": "a", "y": "b"})]
    with pytest.raises(AssertionError):
        forced()
