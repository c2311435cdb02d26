"""Reads a value and streams it as JSON.

JSON passes through byte for byte. So that one reader serves every layout and the usual slips, it also takes
single quotes, bare keys, `key=value`, Python's words and tuples, a comma too many, and strings between a
format's own quote markers.
"""

import json
import re
from contextlib import suppress
from typing import Any

from ....protocol.errors import RequestError
from .cursor import ANYTHING, Cursor, Ended, Malformed, Reading, Sink, finish
from .markers import Markers

MAX_DEPTH = 256  # each level takes up to three of Python's 1,000 stack frames

WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_WORD = re.compile("[A-Za-z0-9+.-]*")
_BARE_KEY = re.compile(r"""[^:="'{}\[\](),<\n\ud800-\udfff]*""")
_OCTAL, _HEX = re.compile("[0-7]*"), re.compile("[0-9A-Fa-f]*")
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_ESCAPES = {letter: "\\" + letter for letter in '"\\/bfnrt'} | {"'": "'"}
_PYTHON_ESCAPES = _ESCAPES | {"a": r"\u0007", "v": r"\u000b", "\n": ""}
_NO_MARKERS = Markers({})
# Models often write these into strings as they are.
_UNESCAPED = {code: json.dumps(chr(code))[1:-1] for code in (*range(0x20), ord('"'))}


class ValueReader:
    def __init__(self, cursor: Cursor, quote: str = "", python: bool = False) -> None:
        """`quote` is a marker around strings that have no escapes. `python` allows Python's own strings."""
        self.cursor, self._quote, self._python = cursor, quote, python
        self._quotes = (*filter(None, [quote]), *(('"""', "'''") if python else ()), '"', "'")
        self.objects = 0  # how many it has read

    def value(self, sink: Sink, depth: int = 0) -> Reading[None]:
        cursor = self.cursor
        check_depth(depth)
        found = yield from cursor.accept(*self._quotes, *_BRACKETS, exact=True)
        if found is None:
            word = yield from cursor.skip(_WORD)
            if not cursor.unread and cursor.cut_off:
                raise Ended
            if not _SCALAR.fullmatch(word := WORDS.get(word, word)):
                raise cursor.failure()
            sink(word)
        elif found.text in _BRACKETS:
            is_object = found.text == "{"
            sink("{" if is_object else "[")
            yield from self.items(sink, _BRACKETS[found.text], is_object, depth + 1)
            sink("}" if is_object else "]")
        else:
            yield from self._string(found.text, sink)

    def whole_value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self.cursor.skip()
        yield from self.value(parts.append)
        return "".join(parts)

    def items(self, sink: Sink, closer: str, keyed: bool, depth: int = 1) -> Reading[int]:
        """Reads through the closing bracket, which it does not write. Returns the number of items."""
        cursor, count, comma = self.cursor, 0, ""
        self.objects += keyed
        while True:
            space = yield from cursor.skip()
            if (yield from cursor.accept(closer, exact=True)):
                sink(space)
                return count
            if count and not comma:
                yield from cursor.expect(",")
                comma = space + ","
                continue
            sink(comma + space)
            if keyed:
                sink((yield from self.key()))
                sink(":" + (yield from cursor.skip()))
            yield from self.value(sink, depth)
            count, comma = count + 1, ""

    def key(self) -> Reading[str]:
        """Reads through the colon or equals sign. Returns the key as JSON, with the space after it."""
        cursor, parts = self.cursor, []
        if found := (yield from cursor.accept(*self._quotes, exact=True)):
            yield from self._string(found.text, parts.append)
            parts.append((yield from cursor.skip()))
        elif word := (yield from cursor.skip(_BARE_KEY, most=256)):
            parts.append(json.dumps(word.strip(), ensure_ascii=False))
        if not (parts and (yield from cursor.accept(":", "="))):
            raise cursor.failure()
        return "".join(parts)

    def _string(self, quote: str, sink: Sink) -> Reading[None]:
        cursor, plain = self.cursor, self.cursor.markers.plain
        sink('"')
        if quote == self._quote:
            yield from cursor.until((quote,), lambda text: sink(escaped(plain(text))), exact=True)
            sink('"')
            return
        unknown_escape = letter_escape = False
        while True:
            found = yield from cursor.until(
                (quote, "\\"), lambda text: sink(plain(text).translate(_UNESCAPED)), exact=True
            )
            if found.text == quote:
                sink('"')
                return
            if not (letter := plain((yield from cursor.skip(ANYTHING, most=1)))):
                raise Ended
            escape = yield from self._escape(letter)
            sink(escaped("\\" + letter) if escape is None else escape)
            unknown_escape |= escape is None
            letter_escape |= letter in tuple("bfnrt\\")
            # In "\d+" the backslash must be literal. In "C:\dir\new" the "\n" may be too, so refuse it.
            if unknown_escape and letter_escape and not self._python:
                raise Malformed

    def _escape(self, letter: str) -> Reading[str | None]:
        """What follows a backslash, as JSON. None if it is no escape."""
        cursor, escapes = self.cursor, _PYTHON_ESCAPES if self._python else _ESCAPES
        if self._python and letter in tuple("01234567"):
            return escaped(chr(int(letter + (yield from cursor.skip(_OCTAL, most=2)), 8)))
        if letter == "u" or (self._python and letter in _HEX_DIGITS):
            digits = yield from cursor.skip(_HEX, most=_HEX_DIGITS[letter])
            if len(digits) < _HEX_DIGITS[letter] or int(digits, 16) > 0x10FFFF:
                raise cursor.failure()
            return "\\u" + digits if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
        return escapes.get(letter)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RequestError(f"the arguments of the model's tool call nest over {MAX_DEPTH} levels")


def escaped(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def python_words(schema: dict[str, Any]) -> list[str]:
    """The booleans and nulls that a schema of one type allows, as Python and many models write them."""
    values = {"boolean": [True, False], "null": [None]}.get(schema["type"], [])
    return [repr(value) for value in values if schema.get("const", value) is value]


def as_json(text: str, python: bool) -> str | None:
    """The JSON for a text that is one whole value, or None."""
    cursor = Cursor(_NO_MARKERS, text.strip())
    with suppress(Malformed, Ended):
        value = finish(ValueReader(cursor, python=python).whole_value())
        if not cursor.unread:
            return value
    return None
