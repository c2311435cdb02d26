"""Turns the text of a tagged value into JSON. Only the tool's schema tells "2" from 2."""

import json
import re
from typing import Any

from ..steering.schema import allowed_types, item_schema, json_type, member_schema
from .calls import OpenCall, parse_json
from .cursor import Malformed
from .markers import Found, leading_space, trailing_space
from .tagged_repair import Tags, key_of
from .values import WORDS, as_json, check_depth, escaped

# Text at the end of a value that may turn out to be a misspelt closing tag, and so is not yet sent.
_MAYBE_CLOSER = re.compile(r"<(/[\w.=-]{0,129}>?\s{0,8})?\Z")


class TaggedValue:
    """Writes one argument to the call. Its value streams if it can only be a string."""

    def __init__(self, tags: Tags, call: OpenCall, header: Found, keys: list[str]) -> None:
        """`keys` are those of the call so far. This argument's is added to them."""
        self._tags, self._call, self._key = tags, call, key_of(header)
        call.write(f'{", " if keys else ""}"{escaped(self._key)}": ')
        keys.append(self._key)
        self._schema = member_schema(call.schema, call.schema, self._key)
        types, _ = allowed_types(call.schema, self._schema)
        # Where the header gives the type, it outranks the schema.
        kinds = [kind for kind, typed in tags.typed_headers.items() if typed == header.text]
        if tags.typed_headers and header.text == tags.header and (not types or "string" in types):
            self._schema, types = {"type": "string"}, {"string"}
        elif kinds and types != {"string"}:
            self._schema, types = (self._schema if tags.item_key else {"type": kinds}), set(kinds)
        self._types = set() if tags.quoted else types
        self._padding = leading_space(tags.closer)
        self._gap = trailing_space(tags.closer)  # stays in the text when the model omits the closer
        self._sent: list[str] = []
        self._held: list[str] = []

    def write(self, text: str) -> None:
        self._held.append(text)
        if not self._sent:
            if not self._surely_string():
                return
            self._call.write('"')
        text = self._call.cursor.markers.plain("".join(self._held))
        tag = _MAYBE_CLOSER.search(text)
        body = text[: tag.start()] if tag else text
        # What may be the white space before the closing tag is kept back too.
        end = len(body) - min(len(self._padding + self._gap), len(trailing_space(body)))
        self._held = [text[end:]]
        self._sent.append(text[:end])
        self._call.write(escaped(text[:end]))

    def end(self, closed: bool = True) -> None:
        text = "".join(self._held)
        if not closed:
            whole = "".join(self._sent) + text
            if not whole.strip():
                raise Malformed  # nothing shows that an empty value was meant
            text = text.removesuffix(self._tags.wrong_closer(self._key, whole) or self._gap)
        text = text.removesuffix(self._padding)
        self._call.write(escaped(text) + '"' if self._sent else self._decode(self._schema, text))

    def _surely_string(self) -> bool:
        if self._types == {"string", "null"}:
            text = "".join(self._held)
            return len(text.partition("<")[0]) > len("null" + self._padding + self._gap) or len(text) > 160
        return self._types == {"string"}

    def _decode(self, schema: Any, raw: str, depth: int = 0) -> str:
        """A value that is not of its type stays a string, for the tool to judge."""
        types, listed = allowed_types(self._call.schema, schema)
        if self._tags.item_key and (nested := self._decode_nested(schema, types, raw, depth + 1)):
            return nested
        text = self._call.cursor.markers.plain(raw)
        literal: str | None = WORDS.get(text.strip(), text.strip())
        try:
            value = parse_json(literal)
        except Malformed:
            structured = "string" not in types and types & {"array", "object"}
            literal = as_json(text, python=True) if structured else None
            value = parse_json(literal) if literal else text
        kind = "integer" if type(value) is int and "integer" in types else json_type(value)
        fits = text not in listed and (kind in types or "string" not in types)
        if literal and (self._tags.quoted or (kind != "string" and fits)):
            return literal
        return json.dumps(text, ensure_ascii=False)

    def _decode_nested(self, schema: Any, types: set[str], raw: str, depth: int) -> str | None:
        check_depth(depth)
        tags, root, markers = self._tags, self._call.schema, self._call.cursor.markers
        if not raw.strip():
            empty = {"string": None, "array": "[]", "object": "{}"}
            return next((text for kind, text in empty.items() if kind in types), None)
        children = tags.children(markers, raw)
        if children is None:
            if "string" not in types and any(markers.find_all([tags.key_open], raw)):
                raise Malformed
            return None
        if "array" in types or ("object" not in types and {key for key, _ in children} == {tags.item_key}):
            items = [
                self._decode(item_schema(root, schema, place), text, depth)
                for place, (_, text) in enumerate(children)
            ]
            return f"[{', '.join(items)}]"
        members = [
            f'"{escaped(key)}": {self._decode(member_schema(root, schema, key), text, depth)}'
            for key, text in children
        ]
        return f"{{{', '.join(members)}}}"
