"""Calls whose arguments are tagged text: Qwen3-Coder, Qwen3.5 and 3.6, and GLM.

Strings are not quoted, so only the tool's schema tells "2" from 2, and only what follows a closing
tag tells it from the same text inside a value.
"""

import json
from abc import abstractmethod
from typing import Any

from ..output.cursor import Cursor, Malformed, Reading, Sink
from ..steering.lark import ANY_TEXT, Lark
from ..steering.schema import json_type, property_types
from ..steering.schema_rules import SchemaRules
from .calls import CallSink, CallSyntax, Schemas, parse_json, tool_name

_CLOSE = "</tool_call>"
_ANY_KEY = r"/[^<>\n]{1,64}/"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class _Value:
    """Turns a value's text into JSON, as it arrives if it can only be a string."""

    def __init__(self, types: set[str], listed_strings: set[str], sink: Sink) -> None:
        self._types, self._listed_strings, self._sink = types, listed_strings, sink
        self._parts: list[str] = []
        self._streaming = False

    def write(self, text: str) -> None:
        if not self._streaming:
            self._parts.append(text)
            if not self._surely_string():
                return
            self._streaming = True
            self._sink('"')
            text = "".join(self._parts)
        self._sink(json.dumps(text, ensure_ascii=False)[1:-1])

    def end(self) -> None:
        self._sink('"' if self._streaming else self._typed("".join(self._parts)))

    def _surely_string(self) -> bool:
        if self._types == {"string", "null"}:
            return sum(map(len, self._parts)) > len("null")
        return self._types == {"string"}

    def _typed(self, text: str) -> str:
        """A value that is not of its type stays a string, for the tool to judge."""
        literal = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            value = parse_json(literal)
        except Malformed:
            value = text
        kind = "integer" if type(value) is int and "integer" in self._types else json_type(value)
        fits = text not in self._listed_strings and (kind in self._types or "string" not in self._types)
        return literal if kind != "string" and fits else json.dumps(text, ensure_ascii=False)


class _TaggedCalls(CallSyntax):
    opener = "<tool_call>"
    key_open: str
    value_close: str
    newline: str  # what the format writes between tags
    value_padding: str  # and inside the tags of a value

    @abstractmethod
    def _read_name(self, cursor: Cursor) -> Reading[str]: ...

    @abstractmethod
    def _read_key(self, cursor: Cursor) -> Reading[str]: ...

    @abstractmethod
    def _accept_ending(self, cursor: Cursor) -> Reading[tuple[bool, str]]:
        """Whether the call ends here, and the text consumed in finding out."""

    @abstractmethod
    def _key_rule(self, lark: Lark, key: str) -> str: ...

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        name = tool_name((yield from self._read_name(cursor)))
        yield from cursor.skip()
        ended, _ = yield from self._accept_ending(cursor)
        if not ended:
            yield from cursor.expect(self.key_open)
        sink.open_call(name)
        sink.arguments("{")
        separator = ""
        while not ended:
            key = yield from self._read_key(cursor)
            sink.arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            ended = yield from self._read_value(
                cursor, _Value(*property_types(tools.get(name), key), sink.arguments)
            )
            separator = ", "
        sink.arguments("}")
        sink.end_call()

    def _read_value(self, cursor: Cursor, value: _Value) -> Reading[bool]:
        """Reads through the tag that opens the next key or ends the call. Returns whether the call ended."""
        closers = (self.value_padding + self.value_close, self.value_close)
        yield from cursor.accept(self.value_padding)
        while True:
            closer = yield from cursor.until(closers, value.write)
            while True:
                space = yield from cursor.skip()
                more = yield from cursor.accept(self.key_open)
                ended, consumed = (False, "") if more else (yield from self._accept_ending(cursor))
                if more or ended:
                    value.end()
                    return ended
                text = closer + space + consumed
                if not (yield from cursor.accept(self.value_close)):
                    break
                value.write(text.removesuffix(self.value_padding))
                closer = closers[0] if text.endswith(self.value_padding) else self.value_close
            value.write(text)

    def _arguments_rule(self, lark: Lark, schema: dict[str, Any] | None) -> str:
        close = self.value_padding + self.value_close
        rules = SchemaRules(lark, schema or {})
        after = lark.literal(self.newline)

        def value_rule(value_schema: Any) -> str:
            return lark.choice(
                lark.text_then(rules.string(option), self.value_close, close)
                if option.get("type") == "string"
                else f"{rules.json(option)} {lark.literal(close)}"
                for option in rules.options(value_schema, untyped="string")
            )

        def member_rule(key: str, value_schema: Any) -> str:
            return f"{self._key_rule(lark, key)} {value_rule(value_schema)} {after}"

        if schema is None:
            any_value = lark.text_then(ANY_TEXT, self.value_close, close)
            return f"({self._key_rule(lark, _ANY_KEY)} {any_value} {after})*"
        return lark.choice(rules.members(option, member_rule, _ANY_KEY) for option in rules.objects())


class QwenXmlCalls(_TaggedCalls):
    markers = (_TaggedCalls.opener, _CLOSE)
    key_open, value_close = "<parameter=", "</parameter>"
    newline = value_padding = "\n"

    def _read_name(self, cursor: Cursor) -> Reading[str]:
        yield from cursor.expect("<function=")
        return (yield from cursor.word(">"))[0]

    def _read_key(self, cursor: Cursor) -> Reading[str]:
        return (yield from cursor.word(">"))[0]

    def _accept_ending(self, cursor: Cursor) -> Reading[tuple[bool, str]]:
        if not (yield from cursor.accept("</function>")):
            return False, ""
        space = yield from cursor.skip()
        ended = (yield from cursor.accept(_CLOSE)) or not (cursor.unread or cursor.cut_off)
        return ended, "</function>" + space

    def _key_rule(self, lark: Lark, key: str) -> str:
        return lark.terminal(f'"<parameter=" {key} ">\\n"')

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        head, tail = lark.literal(f"\n<function={name}>\n"), lark.literal("</function>\n", _CLOSE)
        return f"{head} {self._arguments_rule(lark, schema)} {tail}"


class GlmCalls(_TaggedCalls):
    markers = (_TaggedCalls.opener, _CLOSE, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    key_open, value_close = "<arg_key>", "</arg_value>"
    value_padding = ""

    def __init__(self, newline: str) -> None:
        self.newline = newline

    def _read_name(self, cursor: Cursor) -> Reading[str]:
        yield from cursor.skip()
        name, found = yield from cursor.word("\n", " ", self.key_open, _CLOSE)
        cursor.put_back(found)
        return name

    def _read_key(self, cursor: Cursor) -> Reading[str]:
        key, _ = yield from cursor.word("</arg_key>")
        yield from cursor.expect("<arg_value>")
        return key

    def _accept_ending(self, cursor: Cursor) -> Reading[tuple[bool, str]]:
        return (yield from cursor.accept(_CLOSE)), ""

    def _key_rule(self, lark: Lark, key: str) -> str:
        return (
            f"{lark.literal(self.key_open)} {key} {lark.literal('</arg_key>', self.newline, '<arg_value>')}"
        )

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        return (
            f"{lark.quote(name + self.newline)} {self._arguments_rule(lark, schema)} {lark.literal(_CLOSE)}"
        )
