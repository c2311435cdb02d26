"""Gemma 4: `call:name{key:<|"|>text<|"|>,n:2}`. Keys are bare, and strings have no escapes."""

import json
from typing import Any

from ..output.cursor import Cursor, Malformed, Reading, Sink
from ..steering.lark import Lark
from ..steering.schema_rules import SchemaRules
from .base import Format
from .calls import CallSink, CallSyntax, Schemas, parse_json, tool_name
from .plain_schema import plain_schema
from .reader import ThoughtTags

_QUOTE, _CLOSE = '<|"|>', "<tool_call|>"
_ANY_KEY = r"/[^\s:,{}\[\]<]{1,64}/"
_MAX_DEPTH = 100


class GemmaCalls(CallSyntax):
    opener = "<|tool_call>"
    markers = (opener, _CLOSE, _QUOTE)
    padding = ""

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        yield from cursor.expect("call:")
        name, found = yield from cursor.word("{")
        cursor.put_back(found)
        sink.open_call(tool_name(name))
        yield from _read_value(cursor, sink.arguments, 0)
        yield from cursor.expect_closer(_CLOSE)
        sink.end_call()

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        values = _ValueRules(lark, schema or {})
        arguments = lark.choice(map(values.option_rule, values.objects()))
        return f"{lark.quote('call:' + name)} {arguments} {lark.literal(_CLOSE)}"


def _read_value(cursor: Cursor, sink: Sink, depth: int) -> Reading[None]:
    """Streams a value as JSON."""
    if depth > _MAX_DEPTH:
        raise Malformed
    yield from cursor.skip()
    if (yield from cursor.sees(_QUOTE)):
        yield from _read_string(cursor, sink)
        return
    for opening, closing in ("{}", "[]"):
        if (yield from cursor.accept(opening)):
            sink(opening)
            yield from _read_items(cursor, sink, closing, depth + 1)
            sink(closing)
            return
    word, found = yield from cursor.word(",", "}", "]", "\n", _CLOSE)
    cursor.put_back(found)
    literal = "null" if word.strip() == "None" else word.strip()  # as the first templates wrote it
    parse_json(literal)
    sink(literal)


def _read_items(cursor: Cursor, sink: Sink, closing: str, depth: int) -> Reading[None]:
    yield from cursor.skip()
    first = True
    while not (yield from cursor.accept(closing)):
        if not first:
            yield from cursor.expect(",")
            yield from cursor.skip()
            sink(", ")
        if closing == "}":
            yield from _read_key(cursor, sink)
        yield from _read_value(cursor, sink, depth)
        yield from cursor.skip()
        first = False


def _read_key(cursor: Cursor, sink: Sink) -> Reading[None]:
    if (yield from cursor.sees(_QUOTE)):
        yield from _read_string(cursor, sink)
        yield from cursor.expect(":")
    else:
        key, found = yield from cursor.word(":", _CLOSE)
        if found == _CLOSE:
            raise Malformed
        sink(json.dumps(key.strip(), ensure_ascii=False))
    sink(": ")


def _read_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    yield from cursor.accept(_QUOTE)
    sink('"')
    yield from cursor.until((_QUOTE,), lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1]))
    sink('"')


class _ValueRules(SchemaRules):
    def value_rule(self, schema: Any) -> str:
        return self.lark.recursive(
            (id(self.root), json.dumps(schema)),
            lambda: self.lark.choice(map(self.option_rule, self.options(schema))),
        )

    def option_rule(self, schema: dict[str, Any]) -> str:
        lark = self.lark
        if schema["type"] == "string":
            return f"{lark.literal(_QUOTE)} {lark.text_then(self.string(schema), _QUOTE, _QUOTE)}"
        if schema["type"] == "array":
            return f'"[" {self.items(schema, self.value_rule)} "]"'
        if schema["type"] == "object":
            members = self.members(
                schema,
                lambda key, value: f'{key} ":" {self.value_rule(value)}',
                _ANY_KEY,
                separator='","',
                sort=True,
            )
            return f'"{{" {members} "}}"'
        return self.json(schema)


class GemmaFormat(Format):
    def adapt_tool(self, function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "parameters": plain_schema(function["parameters"])}


GEMMA_4 = GemmaFormat(
    "gemma4",
    ThoughtTags("<|channel>", "<channel|>", label="thought"),
    GemmaCalls(),
    ends=("<|tool_response>",),
    call_anchor="<|tool_call>",
)
