"""Schemas hold patterns in JavaScript's or Python's syntax. The grammar and the validator take Rust's."""

import re
from typing import Any

from ....protocol.errors import RequestError
from .schema import check_limits

MAX_OPTIONAL_PARTS = 4000

# A class that is left open runs to the end: if it failed to match, the search would scan the rest of the
# pattern again from each later bracket.
CHARACTER_CLASS = r"\[(?:\\.|[^\]\\])*+\]?"
_PART = re.compile(rf"\\[pPxu]\{{\w+(?:=\w+)?\}}|\\.|{CHARACTER_CLASS}|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_CLASS_PART = re.compile(r"\\.|.", re.DOTALL)
_CLASS_ESCAPE = re.compile(r"\\[dDsSwW]")
_SPELLINGS = {"{": r"\{", "}": r"\}", "]": r"\]", r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": r"[\s\S]"}
_OPTIONAL = ("?", "*", "{0", "{,", "(|", "||", "|)")
_VALUES = ("const", "enum", "default", "examples")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")


def with_portable_patterns(schema: Any) -> Any:
    if isinstance(schema, dict):
        check_limits(schema)
    return _converted(schema)


def check_optional_parts(source: str) -> None:
    """llguidance's lexer takes time and memory in the square of a run of them, before it checks its fuel."""
    if sum(map(source.count, _OPTIONAL)) > MAX_OPTIONAL_PARTS:
        raise RequestError(f"a pattern or grammar has over {MAX_OPTIONAL_PARTS} optional or repeated parts")


def _converted(node: Any) -> Any:
    if isinstance(node, list):
        return [_converted(item) for item in node]
    if not isinstance(node, dict):
        return node
    converted = {}
    for keyword, value in node.items():
        if keyword == "pattern" and isinstance(value, str):
            value = _portable(value)
        elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
            key = _portable if keyword == "patternProperties" else str
            value = {key(name): _converted(item) for name, item in value.items()}
        elif keyword not in _VALUES:
            value = _converted(value)
        converted[keyword] = value
    return converted


def _portable(pattern: str) -> str:
    check_optional_parts(pattern)
    parts = _PART.findall(pattern)
    return "".join(_SPELLINGS.get(part) or (_class(part) if part[0] == "[" else part) for part in parts)


def _class(text: str) -> str:
    """A bracket inside a class is a character, and so is a hyphen that starts or ends no range: `[\\w-.]`."""
    if "[:" in text:  # a POSIX class
        return text
    parts = _CLASS_PART.findall(text)
    for at in range(1, len(parts) - 1):
        beside_set = at < len(parts) - 2 and any(
            _CLASS_ESCAPE.fullmatch(parts[other]) for other in (at - 1, at + 1)
        )
        if parts[at] == "[" or (parts[at] == "-" and beside_set):
            parts[at] = "\\" + parts[at]
    return "".join(parts)
