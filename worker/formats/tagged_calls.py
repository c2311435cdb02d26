"""Arguments as tagged text, such as `<parameter=city>Oslo</parameter>`.

Strings are not quoted, so only the tool's schema tells "2" from 2. A value streams until it holds one of
the layout's own tags in an unexpected place; `tagged_repair` then decides what was meant.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..steering.lark import Lark
from ..steering.schema import TYPES, allowed_types, declared_keys, item_schema, json_type, member_schema
from ..steering.schema_rules import SchemaRules
from .calls import Call, Layout, parse_json
from .cursor import Found, Malformed, Reading, Sink
from .markers import KEY, SLOT, SYMBOL, leading_space, trailing_space, without_one_tag
from .tagged_repair import Repair, Tags, key_of
from .values import WORDS, as_json, escaped

_ANY_KEY = r"""/[^<>"\s\/][^<>"\n]{0,63}/ & ~/.*\s/"""


@dataclass(frozen=True)
class TaggedArguments(Layout):
    header: str  # from the start of an argument to its value
    closer: str
    separator: str = ""
    typed_headers: Mapping[str, str] = field(default_factory=dict)  # for other types, where they differ
    wrapper: tuple[str, str] | None = None  # around a string that holds tags, such as CDATA
    item_key: str = ""  # arrays and objects are nested tags, and this is an array item's key
    quoted: bool = False  # strings are JSON too
    name = "tagged arguments"

    @property
    def texts(self) -> tuple[str, ...]:
        return self.header, self.closer, self.separator, *self.typed_headers.values()

    @cached_property
    def tags(self) -> Tags:
        headers = tuple(dict.fromkeys((self.header, *self.typed_headers.values())))
        key_open = self.header.partition(KEY)[0]
        slips = [slip for header in headers for slip in without_one_tag(header) if slip.startswith(key_open)]
        if len(headers) > 1:
            slips.append(key_open + KEY + '">')  # the attribute that gives the type was left out
        keyless = tuple(header.removeprefix(key_open) for header in headers)
        return Tags((*headers, *slips), keyless, key_open, self.closer, self.separator, self.wrapper)

    # Reading

    def read(self, call: Call) -> Reading[None]:
        cursor, tags = call.cursor, self.tags
        yield from cursor.skip()
        found = yield from cursor.accept(*tags.headers)
        if found is None and (yield from cursor.sees_one_of(declared_keys(call.schema))):
            found = yield from cursor.accept(*tags.keyless_headers)
        if found is None and not (
            call.name in call.tools.schemas or (yield from cursor.peek(call.calls.tail))
        ):
            raise cursor.failure()
        keys: list[str] = []
        while found:
            found = yield from self._read_value(call, self._start_value(call, found, keys), found, keys)

    def _start_value(self, call: Call, header: Found, keys: list[str]) -> "_Value":
        key = key_of(header)
        call.write(f"{', ' if keys else ''}{json.dumps(key, ensure_ascii=False)}: ")
        keys.append(key)
        return _Value(self, call, member_schema(call.schema, call.schema, key), header.text, call.write)

    def _read_value(
        self, call: Call, value: "_Value", header: Found, keys: list[str]
    ) -> Reading[Found | None]:
        """Returns the header of the next argument, if there is one."""
        cursor, tags, calls = call.cursor, self.tags, call.calls
        yield from cursor.accept(trailing_space(header.text), exact=True)
        if self.wrapper and (yield from cursor.accept(self.wrapper[0], exact=True)):
            yield from cursor.seek((self.wrapper[1] + self.closer,), value.write)
            cursor.take(len(self.wrapper[1]))
        doubtful = (tags.closer, tags.key_open, *self._closer_tokens(call), *filter(str.strip, calls.tails))
        found = yield from cursor.seek(doubtful, value.write)
        if found.text == tags.closer:
            closer = cursor.take(len(found.raw)) + (yield from cursor.skip())
            if following := (yield from cursor.accept(*(self.separator + text for text in tags.headers))):
                value.end()
                return Found(following.text.removeprefix(self.separator), following.match)
            if (yield from cursor.peek(*(calls.tail + start for start in calls.next_starts))):
                value.end()
                return None
            cursor.put_back(closer)

        text = yield from cursor.rest()
        first, *others, rest = Repair(tags, call, keys, text, nested=bool(self.item_key)).arguments()
        value.write(first.value)
        value.end(first.closed)
        for argument in others:
            assert argument.header
            value = self._start_value(call, argument.header, keys)
            value.write(argument.value)
            value.end(argument.closed)
        cursor.put_back(rest.value)
        return None

    def _closer_tokens(self, call: Call) -> list[str]:
        """One of these without the rest of the closer shows a slip."""
        markers = call.cursor.markers
        return [markers.plain(symbol) for symbol in SYMBOL.findall(markers.spell(self.closer))]

    def decode(self, call: Call, schema: Any, raw: str) -> str:
        """The JSON for a value's text. One that is not of its type stays a string, for the tool to judge."""
        types, listed = allowed_types(call.schema, schema)
        if self.item_key and (nested := self._decode_nested(call, schema, types, raw)):
            return nested
        text = call.cursor.markers.plain(raw)
        literal: str | None = WORDS.get(text.strip(), text.strip())
        try:
            value = parse_json(literal)
        except Malformed:
            structured = "string" not in types and types & {"array", "object"}
            literal = as_json(text, python=True) if structured else None
            value = parse_json(literal) if literal else text
        kind = "integer" if type(value) is int and "integer" in types else json_type(value)
        fits = text not in listed and (kind in types or "string" not in types)
        if literal and (self.quoted or (kind != "string" and fits)):
            return literal
        return json.dumps(text, ensure_ascii=False)

    def _decode_nested(self, call: Call, schema: Any, types: set[str], raw: str) -> str | None:
        if not raw.strip():
            return (
                None
                if "string" in types
                else "[]"
                if "array" in types
                else "{}"
                if "object" in types
                else None
            )
        children = self.tags.children(call.cursor.markers, raw)
        if children is None:
            if "string" not in types and call.cursor.markers.pattern(self.tags.key_open).whole.search(raw):
                raise Malformed
            return None
        if "array" in types or ("object" not in types and {key for key, _ in children} == {self.item_key}):
            items = (
                self.decode(call, item_schema(call.schema, schema, place), text)
                for place, (_, text) in enumerate(children)
            )
            return f"[{', '.join(items)}]"
        members = (
            f"{json.dumps(key, ensure_ascii=False)}: "
            + self.decode(call, member_schema(call.schema, schema, key), text)
            for key, text in children
        )
        return f"{{{', '.join(members)}}}"

    # The grammar

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        rules, separator = SchemaRules(lark, schema or {}), lark.loose(self.separator)

        def member_rule(key: str, value: Any) -> str:
            # Where a string needs no quotes, it can spell any other value.
            untyped = TYPES if self.quoted or self.typed_headers else ["string"]
            untyped = ["string", "array", "object"] if self.item_key else untyped
            return lark.recursive(
                (id(rules.root), key, json.dumps(value)),
                lambda: lark.choice(option_rule(key, option) for option in rules.options(value, untyped)),
            )

        def option_rule(key: str, option: dict[str, Any]) -> str:
            kind, closer = option["type"], self.closer.rstrip()
            header = self.typed_headers.get("number" if kind == "integer" else kind, self.header)
            if kind == "string" and not self.quoted:
                ending, *after = SLOT.split(closer)
                value = f"{lark.text_then(rules.string(option), ending)} {_keyed(lark, ''.join(after), key)}"
            elif kind == "array" and self.item_key:
                items = rules.items(option, lambda item: member_rule(lark.quote(self.item_key), item), "")
                value = f"{items} {_keyed(lark, closer, key)}"
            elif kind == "object" and self.item_key:
                value = f"{rules.members(option, member_rule, _ANY_KEY)} {_keyed(lark, closer, key)}"
            else:
                value = f"{self._json_rule(rules, option)} {_keyed(lark, closer, key)}"
            return f"{_keyed(lark, header, key)} {value} {lark.loose(trailing_space(self.closer))}"

        return lark.choice(
            rules.members(option, member_rule, _ANY_KEY, separator) for option in rules.objects()
        )

    def _json_rule(self, rules: SchemaRules, option: dict[str, Any]) -> str:
        """Several templates show a boolean as Python prints it, and their models write it so."""
        if option["type"] != "boolean":
            return rules.json(option)
        values = [option["const"]] if "const" in option else [True, False]
        return rules.lark.choice(
            rules.lark.quote(word(value)) for value in values for word in (json.dumps, str)
        )

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        def argument(key: str, value: Any) -> str:
            plain = isinstance(value, str) and not self.quoted
            text = value if plain else json.dumps(value, ensure_ascii=False)
            header = self.typed_headers.get(json_type(value), self.header)
            return header.replace(KEY, key) + text + self.closer.replace(KEY, key)

        return self.separator.join(argument(key, value) for key, value in arguments.items())


def _keyed(lark: Lark, text: str, key: str) -> str:
    return " ".join(key if part == KEY else lark.literal(part) for part in SLOT.split(text))


class _Value:
    """Turns a value's text into JSON, as it arrives if it can only be a string."""

    def __init__(self, layout: TaggedArguments, call: Call, schema: Any, header: str, sink: Sink) -> None:
        types, _ = allowed_types(call.schema, schema)
        if layout.typed_headers and header == layout.header and (not types or "string" in types):
            schema, types = {"type": "string"}, {"string"}
        elif header in layout.typed_headers.values() and types != {"string"}:
            kinds = [kind for kind, typed in layout.typed_headers.items() if typed == header]
            schema, types = (schema if layout.item_key else {"type": kinds}), set(kinds)
        self._layout, self._call, self._schema, self._sink = layout, call, schema, sink
        self._types = set() if layout.quoted else types
        self._padding = leading_space(layout.closer)
        self._gap = trailing_space(layout.closer)  # which is left over where the closer was forgotten
        self._parts: list[str] = []
        self._streaming = False

    def write(self, text: str) -> None:
        self._parts.append(text)
        if not self._streaming:
            if not self._surely_string():
                return
            self._streaming = True
            self._sink('"')
        text = "".join(self._parts)
        # What may be the white space before the closing tag is kept back.
        kept = min(len(self._padding + self._gap), len(trailing_space(text)))
        self._parts = [text[len(text) - kept :]]
        self._sink(escaped(self._call.cursor.markers.plain(text[: len(text) - kept])))

    def end(self, closed: bool = True) -> None:
        text = "".join(self._parts).removesuffix("" if closed else self._gap).removesuffix(self._padding)
        if self._streaming:
            self._sink(escaped(text) + '"')
        else:
            self._sink(self._layout.decode(self._call, self._schema, text))

    def _surely_string(self) -> bool:
        if self._types == {"string", "null"}:
            return sum(map(len, self._parts)) > len("null" + self._padding + self._gap)
        return self._types == {"string"}
