"""Tells how a template writes a call's arguments."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..calls import ArgumentLayout
from ..json_calls import JsonArguments, JsonEnvelope
from ..literal_calls import LiteralArguments
from ..markers import ID, KEY, NAME
from ..tagged_calls import TaggedArguments
from .samples import ARGUMENTS, KEYS, VALUES, Samples, after, before, between

Written = Callable[[dict[str, Any]], str]
Recognised = tuple[ArgumentLayout, str] | None  # with the text that it writes for `ARGUMENTS`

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


def find_layout(samples: Samples, written: Written) -> Recognised:
    return _json_layout(written(ARGUMENTS)) or _literal_layout(written) or _tagged_layout(samples, written)


def _json_layout(call: str) -> Recognised:
    objects, inside = [], call.index(VALUES[0])  # those around the value, from the innermost out
    for start in reversed([at for at in range(inside) if call[at] == "{"]):
        with suppress(ValueError):
            members, end = _JSON.raw_decode(call, start)
            if end > inside:
                objects.append((members, call[start:end]))
    for members, text in objects:
        names = [key for key, value in members.items() if value == NAME]
        holders = [key for key, value in members.items() if value in (ARGUMENTS, json.dumps(ARGUMENTS))]
        if names and holders:
            return JsonEnvelope(tuple(members), names[0], holders[0]), text
    return next(((JsonArguments(), text) for members, text in objects if members == ARGUMENTS), None)


def _literal_layout(written: Written) -> Recognised:
    numbers = written(dict(zip(KEYS, map(int, _NUMBERS), strict=False)))
    match = re.search(rf"([({{])\s*{KEYS[0]}(\s*[:=]\s*)(\S*?){_NUMBERS[0]}\3(\s*,\s*){KEYS[1]}", numbers)
    if match is None:
        return None
    brackets, call = "()" if match[1] == "(" else "{}", written(ARGUMENTS)
    quote = between(call, KEYS[0] + match[2], VALUES[0])
    start, end = call.rfind(brackets[0], 0, call.find(KEYS[0])), call.find(brackets[1], call.find(VALUES[0]))
    layout = LiteralArguments(brackets, match[2], match[4], "" if quote in ("'", '"') else quote)
    return (layout, call[start : end + 1]) if 0 <= start < end else None


def _tagged_layout(samples: Samples, written: Written) -> Recognised:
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
    argument = (header + VALUES[0] + closer).replace(KEY, KEYS[0])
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
    wrapper = (prefix, suffix.rstrip()) if found and prefix and suffix.strip() else ("", "")
    item = re.match(
        re.escape(header).replace(KEY, r"(\w+)"), value_text([VALUES[0]]).removeprefix(header).lstrip()
    )
    layout = TaggedArguments(
        header, closer, separator, typed_headers, wrapper, item[1] if item else "", quoted
    )
    return layout, argument if argument in written(ARGUMENTS) else argument.rstrip()
