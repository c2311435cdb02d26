"""Reads a value and streams it as JSON.

JSON passes through byte for byte. So that one reader serves every layout and the usual slips, it also takes
single quotes, bare keys, `key=value`, Python's words and tuples, a comma too many, and strings between a
format's own quote markers.
"""

import json
import re
import string
from contextlib import suppress

from ....protocol.errors import RequestError
from .cursor import Cursor, Ended, Malformed, Reading, Sink, finish
from .markers import Markers

MAX_DEPTH = 256  # each level takes up to three of Python's 1,000 stack frames

WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_SCALAR_CHARACTERS = string.ascii_letters + string.digits + "+-."
_BARE_KEY = re.compile(r"""^[^"'{}\[\](),<\n\ud800-\udfff]{1,256}""")
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_PYTHON_ESCAPES = {"a": r"\u0007", "v": r"\u000b", "\n": ""}
# Models often write these into strings as they are.
_UNESCAPED = {code: json.dumps(chr(code))[1:-1] for code in (*range(0x20), ord('"'))}


class ValueReader:
    def __init__(self, cursor: Cursor, quote: str = "", python: bool = False) -> None:
        """`quote` is a marker around strings that have no escapes. `python` allows Python's own strings."""
        self._cursor, self._quote, self._python = cursor, quote, python
        self._quotes = (*filter(None, [quote]), *(('"""', "'''") if python else ()), '"', "'")
        self.objects = 0  # how many it has read

    def value(self, sink: Sink, depth: int = 0) -> Reading[None]:
        cursor = self._cursor
        check_depth(depth)
        found = yield from cursor.accept(*self._quotes, *_BRACKETS, exact=True)
        if found is None:
            word = yield from cursor.skip(_SCALAR_CHARACTERS)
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
        yield from self._cursor.skip()
        yield from self.value(parts.append)
        return "".join(parts)

    def items(self, sink: Sink, closer: str, keyed: bool, depth: int = 1) -> Reading[int]:
        """Reads through the closing bracket, which it does not write. Returns the number of items."""
        cursor, count, comma = self._cursor, 0, ""
        self.objects += keyed
        while True:
            space = yield from cursor.skip()
            if (yield from cursor.accept(closer, exact=True)):
                sink(space)
                return count
            if count and not comma:
                yield from cursor.expect(",", exact=True)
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
        cursor, parts = self._cursor, []
        if found := (yield from cursor.accept(*self._quotes, exact=True)):
            yield from self._string(found.text, parts.append)
            parts.append((yield from cursor.skip()))
            yield from cursor.expect(":", "=", exact=True)
            return "".join(parts)

        def collect(text: str) -> None:
            parts.append(text)
            if excess := _BARE_KEY.sub("", "".join(parts)):
                cursor.put_back(excess)  # so the failure is at the same place however tokens split the text
                raise Malformed

        yield from cursor.until((":", "="), collect, exact=True)
        if not parts:
            raise Malformed
        return json.dumps("".join(parts).strip(), ensure_ascii=False)

    def _string(self, quote: str, sink: Sink) -> Reading[None]:
        cursor, plain = self._cursor, self._cursor.markers.plain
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
            letter = plain((yield from cursor.characters(1)))
            escape = yield from self._escape(letter)
            sink(escaped("\\" + letter) if escape is None else escape)
            unknown_escape |= escape is None
            letter_escape |= letter in tuple("bfnrt\\")
            # In "\d+" the backslash must be literal. In "C:\dir\new" the "\n" may be too, so refuse it.
            if unknown_escape and letter_escape and not self._python:
                raise Malformed

    def _escape(self, letter: str) -> Reading[str | None]:
        """What follows a backslash, as JSON. None if it is no escape."""
        if letter in tuple('"\\/bfnrt'):
            return "\\" + letter
        if letter == "'":
            return letter
        if self._python and letter in _PYTHON_ESCAPES:
            return _PYTHON_ESCAPES[letter]
        if self._python and letter in tuple(string.octdigits):
            digits = letter + (yield from self._cursor.skip(string.octdigits))
            return escaped(chr(int(digits[:3], 8))) + digits[3:]
        if letter == "u" or (self._python and letter in _HEX_DIGITS):
            digits = yield from self._cursor.characters(_HEX_DIGITS[letter])
            if digits.strip(string.hexdigits) or int(digits, 16) > 0x10FFFF:
                raise Malformed
            return "\\u" + digits if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
        return None


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RequestError(f"the arguments of the model's tool call nest over {MAX_DEPTH} levels")


def escaped(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(text: str, python: bool) -> str | None:
    """The JSON for a text that is one whole value, or None."""
    cursor = Cursor(_NO_MARKERS, text.strip())
    with suppress(Malformed, Ended):
        value = finish(ValueReader(cursor, python=python).whole_value())
        if not cursor.unread:
            return value
    return None


_NO_MARKERS = Markers()
