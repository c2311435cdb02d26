"""Arguments as tagged text, such as `<parameter=city>Oslo</parameter>`.

A value streams until it holds one of the layout's own tags in an unexpected place; `tagged_repair` then
decides what was meant.
"""

import json
from itertools import islice
from typing import Any

from ..steering.lark import Lark
from ..steering.schema import TYPES, declared_keys, json_type
from ..steering.schema_rules import SchemaRules
from .calls import ArgumentLayout, OpenCall
from .cursor import ANYTHING, Reading
from .markers import KEY, SLOT, SYMBOL, Found, trailing_space
from .tagged_repair import Repair, Tags, key_of
from .tagged_values import TaggedValue
from .values import python_words

_ANY_KEY = r"""/[^<>"\s\/][^<>"\n]{0,63}/ & ~/.*\s/"""
# A repair may search the whole rest of the reply. For a model that repeats a slip in every call, that takes
# time in the square of the calls (1.6 s for 400), so a reply's later repairs look only a few calls ahead.
_FULL_REPAIRS = 8
_LOOKAHEAD_CALLS = 4


class TaggedArguments(Tags, ArgumentLayout):
    name = "tagged arguments"

    @property
    def texts(self) -> tuple[str, ...]:
        return self.header, self.closer, self.separator, *self.typed_headers.values()

    # Reading

    def read(self, call: OpenCall) -> Reading[None]:
        cursor = call.cursor
        found = yield from cursor.allow(*self.headers)
        if found is None and (yield from cursor.sees_one_of(declared_keys(call.schema))):
            found = yield from cursor.accept(*self.keyless_headers)
            if found and key_of(found) not in declared_keys(call.schema):  # it only starts like one
                raise cursor.failure()
        is_known = call.name in call.tools.schemas
        if not (found or is_known or (yield from cursor.peek(call.calls.tail))):
            raise cursor.failure()
        keys: list[str] = []
        while found:
            found = yield from self._read_argument(call, found, keys)

    def _read_argument(self, call: OpenCall, header: Found, keys: list[str]) -> Reading[Found | None]:
        """Returns the header of the next argument, if there is one."""
        cursor, calls, value = call.cursor, call.calls, TaggedValue(self, call, header, keys)
        yield from cursor.accept(trailing_space(header.text), exact=True)
        if self.wrapper[0] and (yield from cursor.accept(self.wrapper[0], exact=True)):
            yield from cursor.seek((self.wrapper[1] + self.closer,), value.write)
            cursor.take(len(self.wrapper[1]))
        # A control token of the closer that comes without the rest of it means that the model slipped.
        closer_tokens = map(cursor.markers.plain, SYMBOL.findall(cursor.markers.spell(self.closer)))
        doubtful = (self.closer, self.key_open, *closer_tokens, *filter(str.strip, calls.tails))
        found = yield from cursor.seek(doubtful, value.write)
        if found.text == self.closer:
            closer = cursor.take(len(found.raw)) + (yield from cursor.skip())
            if following := (yield from cursor.accept(*(self.separator + text for text in self.headers))):
                value.end()
                return Found(following.text.removeprefix(self.separator), following.match)
            if (yield from cursor.peek(*(calls.tail + start for start in calls.next_starts))):
                value.end()
                return None
            cursor.put_back(closer)

        text = yield from cursor.skip(ANYTHING)
        cursor.repairs += 1
        end = len(text) if cursor.repairs <= _FULL_REPAIRS else _end_of_lookahead(call, text)
        cursor.put_back(text[end:])
        if not (arguments := Repair(self, call, keys, text[:end]).arguments()):
            raise cursor.failure()
        for argument in arguments:
            value = TaggedValue(self, call, argument.header, keys) if argument.header else value
            value.write(argument.value)
            value.end(argument.closed)
        cursor.put_back(text[arguments[-1].end : end])
        return None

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
                spellings = " | ".join([rules.json(option), *map(lark.quote, python_words(option))])
                value = f"({spellings}) {_keyed(lark, closer, key)}"
            return f"{_keyed(lark, header, key)} {value} {lark.loose(trailing_space(self.closer))}"

        return lark.choice(
            rules.members(option, member_rule, _ANY_KEY, separator) for option in rules.objects()
        )

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        def argument(key: str, value: Any) -> str:
            plain = isinstance(value, str) and not self.quoted
            text = value if plain else json.dumps(value, ensure_ascii=False)
            header = self.typed_headers.get(json_type(value), self.header)
            return header.replace(KEY, key) + text + self.closer.replace(KEY, key)

        return self.separator.join(argument(key, value) for key, value in arguments.items())


def _end_of_lookahead(call: OpenCall, text: str) -> int:
    starts = call.cursor.markers.find_all(call.calls.next_starts[:1], text)
    return next((start.match.start() for start in islice(starts, _LOOKAHEAD_CALLS, None)), len(text))


def _keyed(lark: Lark, text: str, key: str) -> str:
    return " ".join(key if part == KEY else lark.literal(part) for part in SLOT.split(text))
