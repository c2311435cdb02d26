"""Arguments as a JSON object: on its own after the tool's name, or in an envelope that holds the name."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..steering.lark import Lark
from ..steering.schema import declared_keys
from .calls import ArgumentLayout, OpenCall, parse_json
from .cursor import Cursor, Malformed, Reading, finish
from .values import ValueReader

_NAME_KEYS = ("name", "tool_name", "function", "tool")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_NOTE_KEYS = ("id", "type")
_FENCES = ("```json", "```")
# An object around the envelope starts with a second brace, or with OpenAI's `function`.
_OUTER_STARTS = ("{", '"function": {', '"type": "function", "function": {')


class JsonArguments(ArgumentLayout):
    name = "JSON arguments"
    is_json = True

    def read(self, call: OpenCall) -> Reading[None]:
        yield from _read_arguments(call, ValueReader(call.cursor))

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        return lark.arguments(schema)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True)
class JsonEnvelope(ArgumentLayout):
    keys: tuple[str, ...] = ("name", "arguments")  # in the template's order
    name_key: str = "name"
    arguments_key: str = "arguments"
    name = "JSON"
    is_json = True

    @cached_property
    def starts(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return tuple(f'{{"{key}"' for key in dict.fromkeys((*self.keys, "type")))

    def read(self, call: OpenCall) -> Reading[None]:
        cursor, values = call.cursor, ValueReader(call.cursor)
        name: Any = None
        others: dict[str, str] = {}
        count: int | None = None  # of the members of the arguments' object, once that has been read
        fenced = call.marked and (yield from cursor.allow(*_FENCES))
        yield from cursor.expect("{")
        outer = call.marked and (yield from cursor.allow(*_OUTER_STARTS))
        yield from cursor.skip()
        while not (yield from cursor.peek("}")):
            key = parse_json((yield from values.key()))
            yield from cursor.skip()
            if key in (self.name_key, *_NAME_KEYS) and name is None:
                name = parse_json((yield from values.whole_value()))
                if not (call.marked or (isinstance(name, str) and name in call.tools.schemas)):
                    raise Malformed
            elif self._holds_arguments(key, call, name) and count is None:
                if name is not None and not call.name:  # the head may have named it too
                    call.open(name)
                count = yield from _read_arguments(call, values)
            elif key in others or key == self.arguments_key:
                raise Malformed  # a repeated key: a client would keep only one of its values
            elif name is None and not call.marked and key not in (*self.keys, *_NOTE_KEYS):
                raise Malformed
            else:
                others[key] = yield from values.whole_value()
            if not (yield from cursor.allow(",")):
                break
            yield from cursor.skip()
        if outer or fenced:
            yield from cursor.expect("}")
            yield from cursor.allow("}" if outer else "```")
        else:
            yield from self._read_end(call, flat=count is not None and values.objects == 1)
        if not call.name:
            call.open(name)
        self._write_strays(call, others, count)

    def _holds_arguments(self, key: str, call: OpenCall, name: Any) -> bool:
        if key == self.arguments_key:
            return True
        schema = call.tools.schemas.get(name) if isinstance(name, str) else None
        return key in _ARGUMENT_KEYS and key not in declared_keys(schema)

    def _read_end(self, call: OpenCall, flat: bool) -> Reading[None]:
        """Allows one closing brace too many, or one too few if no nested object makes that ambiguous."""
        cursor, tail = call.cursor, call.calls.tail.strip()
        if not (yield from cursor.accept("}")) and not (flat and tail and (yield from cursor.peek(tail))):
            raise cursor.failure()
        if tail and (yield from cursor.peek("}" + tail)):
            cursor.take(1)

    def _write_strays(self, call: OpenCall, others: dict[str, str], count: int | None) -> None:
        """Arguments that the model wrote beside the name."""
        declared = declared_keys(call.schema)
        for key, value in others.items():
            if key == self.name_key:
                if parse_json(value) == call.name and key not in declared:
                    continue
                raise Malformed  # ambiguous: it may be the tool's name or an argument
            if key in self.keys or (key == "type" and value == '"function"'):
                if count is None and key in declared:
                    raise Malformed  # it may be an argument
                continue
            if key in _NOTE_KEYS and key not in declared and count is not None:
                continue
            if key not in declared and (declared or not call.marked):
                raise Malformed
            call.write(f"{', ' if count else ''}{json.dumps(key, ensure_ascii=False)}: {value}")
            count = (count or 0) + 1

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        comma = f'"," {lark.space()}'
        needed = {
            self.name_key: lark.quote(json.dumps(name, ensure_ascii=False)),
            self.arguments_key: lark.arguments(schema),
        }
        parts, first = [], min(map(self.keys.index, needed))
        for place, key in enumerate(self.keys):
            value = needed.get(key, r'/"[A-Za-z0-9_:.-]{0,40}"|[0-9]{1,4}/')  # the other keys hold ids
            member = f"{lark.quote(json.dumps(key) + ':')} {lark.space()} {value}"
            member = f"{comma if place > first else ''} {member} {comma if place < first else ''}"
            parts.append(member if key in needed else f"({member})?")
        return f'"{{" {lark.space()} {" ".join(parts)} {lark.space()} "}}"'

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return json.dumps({self.name_key: name, self.arguments_key: arguments}, ensure_ascii=False)


def _read_arguments(call: OpenCall, values: ValueReader) -> Reading[int]:
    """Streams an object's members, and returns their number."""
    if (yield from values.cursor.allow("{")):
        return (yield from values.items(call.write, "}", keyed=True))
    inner = parse_json((yield from values.whole_value()))
    if inner in (None, ""):
        return 0
    if not isinstance(inner, str) or not isinstance(parse_json(inner), dict):
        raise Malformed
    # An object inside a string, as in OpenAI's own messages.
    return finish(_read_arguments(call, ValueReader(Cursor(call.cursor.markers, inner))))
