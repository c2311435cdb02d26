"""Shapes of schema that pydantic, zod and MCP servers write, in each way of writing arguments."""

import enum
import uuid
from typing import Annotated

import pydantic
import pytest

from mlxd.protocol.errors import RequestError
from mlxd.protocol.generation import Tool
from support.formats import STYLES
from support.grammars import closed, obeys

FORMATS = ["qwen3", "qwen3.6", "glm4.7", "gemma4"]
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
    "double": (closed(x={"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}), 2.5, -1),
}


def call(player, name, parameters, value):
    style = STYLES[name]
    script = style.thought.format("") + style.call("f", {"x": value}) + style.end
    return obeys(player(name), script, tools=(Tool("f", "", parameters),), tool_choice="required")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_a_schema_allows_its_values_and_no_others(player, name, case):
    parameters, right, wrong = CASES[case]
    assert call(player, name, parameters, right).calls == [("f", {"x": right})]
    with pytest.raises(AssertionError):
        call(player, name, parameters, wrong)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "alternatives",
    [
        [INTEGER, {"type": "number"}],
        [{"const": "a"}, STRING],
        [{"type": "object", "required": ["a"]}, {"type": "object", "required": ["b"]}],
    ],
)
def test_alternatives_that_overlap_are_refused(player, name, alternatives):
    with pytest.raises(RequestError, match="oneOf"):
        call(player, name, closed(x={"oneOf": alternatives}), 1)


def test_unquoted_values_under_a_pattern_keep_their_type(player):
    parameters = {"patternProperties": {"^x": STRING}, "additionalProperties": False}
    assert call(player, "qwen3.6", parameters, "12").calls == [("f", {"x": "12"})]
