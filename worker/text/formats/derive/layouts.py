"""Tells how a template writes a call's arguments."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..calls import ArgumentLayout
from ..json_calls import JsonArguments, JsonEnvelope
from ..literal_calls import LiteralArguments
from ..markers import ID, KEY, NAME, trailing_space
from ..tagged_calls import TaggedArguments
from .samples import KEYS, VALUES, Samples, after, before, between

Written = Callable[[dict[str, Any]], str]
Span = Callable[[str, str], tuple[int, int] | None]  # of the arguments that hold a value, in a text
Split = Callable[[str, Sequence[str]], list[str] | None]

_NUMBERS = ("7001", "7002")
_WITH_TAGS = "zq<a&b>\nzq"
_TYPES = {  # a value of each type, and the ways that templates write it
    "number": (7, "7"),
    "boolean": (True, "true|True"),
    "null": (None, "null|None"),
    "array": ([7], r"\[7\]"),
    "object": ({"k": 7}, r"\{.k.: ?7\}"),
}
_JSON = json.JSONDecoder()


def find_layout(samples: Samples, written: Written) -> tuple[ArgumentLayout, Split] | None:
    """Also returns a function that gives the text before, between and after the arguments of calls."""
    found = _json_layout(written) or _literal_layout(written) or _tagged_layout(samples, written)
    if found is None:
        return None
    layout, span = found

    def split(text: str, values: Sequence[str]) -> list[str] | None:
        parts = []
        for value in values:
            if (place := span(text, value)) is None:
                return None
            parts.append(text[: place[0]])
            text = text[place[1] :]
        return [*parts, text]

    return layout, split


def _objects_around(text: str, value: str) -> list[tuple[dict[str, Any], int, int]]:
    """The JSON objects that hold the value, from the innermost out."""
    objects, inside = [], text.find(value)
    for start in reversed([at for at in range(max(inside, 0)) if text[at] == "{"]):
        with suppress(ValueError):
            members, end = _JSON.raw_decode(text, start)
            if end > inside:
                objects.append((members, start, end))
    return objects


def _json_layout(written: Written) -> tuple[ArgumentLayout, Span] | None:
    arguments = {KEYS[0]: VALUES[0]}
    objects = [members for members, _, _ in _objects_around(written(arguments), VALUES[0])]
    if not objects:
        return None
    outer = objects[0] if objects[0] != arguments else objects[1] if len(objects) > 1 else {}
    name_key = next((key for key, value in outer.items() if value == NAME), None)
    arguments_key = next(
        (key for key, value in outer.items() if value in (arguments, json.dumps(arguments))), None
    )
    level, layout = 0, JsonArguments()
    if name_key and arguments_key:
        level, layout = objects.index(outer), JsonEnvelope(tuple(outer), name_key, arguments_key)
    elif objects[0] != arguments:
        return None

    def span(text: str, value: str) -> tuple[int, int] | None:
        around = _objects_around(text, value)
        return around[level][1:] if len(around) > level else None

    return layout, span


def _literal_layout(written: Written) -> tuple[ArgumentLayout, Span] | None:
    numbers = written(dict(zip(KEYS, map(int, _NUMBERS), strict=False)))
    match = re.search(rf"([({{])\s*{KEYS[0]}(\s*[:=]\s*)(\S*?){_NUMBERS[0]}\3(\s*,\s*){KEYS[1]}", numbers)
    if match is None:
        return None
    brackets = "()" if match[1] == "(" else "{}"
    quote = between(written({KEYS[0]: VALUES[0]}), KEYS[0] + match[2], VALUES[0])

    def span(text: str, value: str) -> tuple[int, int] | None:
        start, end = text.rfind(brackets[0], 0, text.find(KEYS[0])), text.find(brackets[1], text.find(value))
        return (start, end + 1) if 0 <= start < end else None

    return LiteralArguments(brackets, match[2], match[4], "" if quote in ("'", '"') else quote), span


def _tagged_layout(samples: Samples, written: Written) -> tuple[ArgumentLayout, Span] | None:
    def keyed(arguments: dict[str, Any]) -> str:
        return written(arguments).replace(KEYS[0], KEY).replace(KEYS[1], KEY)

    def tags(first: Any, second: Any) -> tuple[str, str, str]:
        """The header, closer and separator around two values of one type."""
        text = keyed({KEYS[0]: first, KEYS[1]: second})
        start, middle = before(text, str(first)), between(text, str(first), str(second))
        header = samples.common_end(start, middle).lstrip()
        middle = middle.removesuffix(header)
        closer = samples.common_start(middle, after(text, str(second)))
        return header, closer, middle.removeprefix(closer)

    header, closer, separator = tags(*VALUES)
    number_header, number_closer, _ = tags(*map(int, _NUMBERS))
    key_open = header.partition(KEY)[0]
    if not (KEY in header and key_open.strip() and closer.strip()) or NAME in header or ID in header:
        return None
    quoted = header == number_header + '"' and closer == '"' + number_closer
    string_header, string_closer = header, closer
    if quoted:
        header, closer = number_header, number_closer

    def value_text(value: Any) -> str:
        """From the header up to the closer."""
        text = keyed({KEYS[0]: value})
        return text[text.find(key_open + KEY) : text.rfind(closer.strip())]

    typed_headers = {}
    if number_header != header:  # the header says which type its value has
        for kind, (value, spelling) in _TYPES.items():
            shown = re.fullmatch(rf"(?s)(.*)(?:{spelling})\s*", value_text(value))
            typed_headers[kind] = shown[1] if shown else number_header

    prefix, found, suffix = value_text(_WITH_TAGS).removeprefix(header).partition(_WITH_TAGS)
    wrapper = (prefix, suffix.rstrip()) if found and prefix and suffix.strip() else None
    item = re.match(
        re.escape(header).replace(KEY, r"(\w+)"), value_text([VALUES[0]]).removeprefix(header).lstrip()
    )

    def span(text: str, value: str) -> tuple[int, int] | None:
        whole = string_header.replace(KEY, KEYS[0]) + value + string_closer.replace(KEY, KEYS[0]).rstrip()
        start = text.find(whole)
        end = start + len(whole)
        space = trailing_space(string_closer)
        return (start, end + len(space) * text.startswith(space, end)) if start >= 0 else None

    layout = TaggedArguments(
        header, closer, separator, typed_headers, wrapper, item[1] if item else "", quoted
    )
    return layout, span
