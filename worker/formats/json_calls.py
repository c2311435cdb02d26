"""Calls written as JSON: Qwen3's inside tags, and Llama 3's with nothing around them."""

import json
from collections.abc import Container
from typing import Any

from ..output.cursor import SPACE, Cursor, Ended, Malformed, Reading, Sink
from ..steering.lark import Lark
from .calls import CallSink, CallSyntax, Schemas, parse_json, tool_name

_OUTSIDE_STRINGS = frozenset(SPACE + ",:+-.0123456789Eetruefalsenull")
# Models often write these into strings as they are.
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


class QwenJsonCalls(CallSyntax):
    opener = "<tool_call>"
    markers = (opener, "</tool_call>")

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        yield from read_call_object(cursor, sink)
        yield from cursor.expect_closer("</tool_call>")
        sink.end_call()

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        call = call_object_rule(lark, name, "arguments", schema)
        return f'"\\n"? {call} "\\n"? {lark.literal("</tool_call>")}'


class LlamaCalls(CallSyntax):
    opener = "<|python_tag|>"
    markers = (opener,)
    bare = True
    padding = ""

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        yield from read_call_object(cursor, sink, only=tools)
        sink.end_call()

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        return call_object_rule(lark, name, "parameters", schema)


def call_object_rule(lark: Lark, name: str, key: str, schema: dict[str, Any] | None) -> str:
    head = lark.terminal(
        rf'/\{{"name": ?/ {lark.quote(json.dumps(name, ensure_ascii=False))} /, ?"{key}": ?/'
    )
    return f'{head} {lark.arguments(schema)} "}}"'


def read_call_object(cursor: Cursor, sink: CallSink, only: Container[str] | None = None) -> Reading[None]:
    """Reads `{"name": ..., "arguments": ...}` in either order. With `only`, other JSON is no call."""
    name: str | None = None
    early: list[str] = []  # arguments that came before the name
    sent = False
    yield from cursor.expect("{")
    while True:
        key = yield from _read_value(cursor)
        yield from cursor.expect(":")
        if key in ("arguments", "parameters"):
            if sent or early:
                raise Malformed
            if name is not None:
                sink.open_call(name)
                sent = True
            yield from read_arguments(cursor, sink.arguments if sent else early.append)
        elif key == "name":
            name = tool_name((yield from _read_value(cursor)))
            if only is not None and name not in only:
                raise Malformed
        elif only is None or key == "type":
            yield from _read_value(cursor)
        else:
            raise Malformed
        yield from cursor.skip()
        if not (yield from cursor.accept(",")):
            break
    yield from cursor.expect("}")
    if name is None:
        raise Malformed
    if not sent:
        sink.open_call(name)
        sink.arguments("".join(early) or "{}")


def read_arguments(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Streams a JSON object as it is written."""
    yield from cursor.skip()
    if (yield from cursor.sees("{")):
        yield from _read_value(cursor, sink)
        return
    inner = yield from _read_value(cursor)  # an object inside a string, as in OpenAI's own messages
    if not isinstance(inner, str) or not isinstance(parse_json(inner), dict):
        raise Malformed
    sink(inner)


def _read_value(cursor: Cursor, sink: Sink | None = None) -> Reading[Any]:
    """Reads a string, an object or an array."""
    parts: list[str] = []

    def write(text: str) -> None:
        parts.append(text)
        if sink:
            sink(text)

    def write_structure(text: str) -> None:
        if not _OUTSIDE_STRINGS.issuperset(text):
            raise Malformed
        write(text)

    yield from cursor.skip()
    if not cursor.unread.startswith(('"', "{", "[")):
        raise Malformed if cursor.unread else Ended
    depth = 0
    while True:
        found = yield from cursor.until(('"', "{", "}", "[", "]"), write_structure)
        write(found)
        depth += (found in "{[") - (found in "}]")
        while found in ('"', "\\"):
            found = yield from cursor.until(('"', "\\"), lambda text: write(text.translate(_CONTROL_ESCAPES)))
            write(found)
            if found == '"':
                break
            write((yield from cursor.character()))
        if depth == 0:
            return parse_json("".join(parts))
