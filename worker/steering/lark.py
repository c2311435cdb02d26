"""Builds a grammar in llguidance's Lark. Methods return an expression to use in a rule.

llguidance's lexer is greedy and never backtracks, so free text and the text that ends it must be one
terminal. A marker that is a token is no text, and ends any terminal.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from ...protocol.errors import RequestError
from ..output.cursor import SPACE
from .schema import as_arguments

ANY_TEXT = "/(?s:.*)/"

_MOST_PADDING = 8
_MOST_WORK = 2 << 20
# Room for any usual indentation, and too little for a model to get lost in.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t]{1,4}|[ \t]?(\r?\n){1,2}[ \t]{0,40}"}


class Lark:
    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._marker_tokens = marker_tokens
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._work = 0

    def charge(self, characters: int) -> None:
        """References let a small schema stand for a huge grammar, so the work is bounded as it is done."""
        self._work += characters
        if self._work > _MOST_WORK:
            raise RequestError("the schema is too large once its references are followed")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        self.charge(len(body))
        return self._define(("rule", body), "r", options, lambda: body or '""')

    def terminal(self, body: str) -> str:
        return self._define(("terminal", body), "T", "", lambda: body)

    def recursive(self, key: Hashable, body: Callable[[], str]) -> str:
        """A rule whose body may ask for the same key again."""
        return self._define(key, "r", "", body)

    def choice(self, options: Iterable[str]) -> str:
        bodies = [option.strip() or '""' for option in options]
        if not bodies:
            raise RequestError("no value can match the schema")
        return self.rule(" | ".join(bodies))

    def quote(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def literal(self, *parts: str) -> str:
        """Markers and text, one after another."""
        tokens = self._marker_tokens
        return " ".join(
            f"<[{tokens[part]}]>" if part in tokens else self.quote(part) for part in parts if part
        )

    def space(self, characters: str = SPACE) -> str:
        escaped = self.quote(characters)[1:-1]
        return f"/[{escaped}]{{1,{_MOST_PADDING}}}/?" if characters else ""

    def json(self, schema: Any) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False))

    def arguments(self, schema: dict[str, Any] | None) -> str:
        return self.json(as_arguments(schema or {}))

    def any_name(self, names: Iterable[str]) -> str:
        """For use inside a regular expression."""
        return regex_to_lark("|".join(map(re.escape, names)), "")

    def containing(self, text: str) -> str:
        return "" if text in self._marker_tokens else f"{ANY_TEXT} {self.quote(text)} {ANY_TEXT}"

    def starting_with(self, text: str) -> str:
        return "" if text in self._marker_tokens else rf"/\s*/ {self.quote(text)} {ANY_TEXT}"

    def text(self, pattern: str, excluded: Sequence[str] = ()) -> str:
        """A terminal for the text that matches the pattern and none of the excluded ones."""
        return self.terminal(f"({pattern})" + "".join(f" & ~({other})" for other in excluded if other))

    def text_then(self, pattern: str, marker: str, ending: str) -> str:
        """Text that does not hold the marker, then an ending that does."""
        text = self.text(pattern, [self.containing(marker)])
        if ending in self._marker_tokens:
            return f"{text} {self.literal(ending)}"
        # Unless it is lazy, the lexer looks for a longer match, and gives up if the text has a length limit.
        return self.rule(self.terminal(f"{text} {self.quote(ending)}"), "[lazy]")

    def text_through(self, marker: str, excluded: Sequence[str] = (), mentions: Iterable[str] = ()) -> str:
        """Any text up to and including the marker. It may mention other markers."""
        if marker not in self._marker_tokens:
            return self.rule(self.text(f"{ANY_TEXT} {self.quote(marker)}", excluded), "[lazy]")
        parts = [self.text("/(?s:.+)/", excluded)]
        parts += [self.literal(other) for other in mentions if other in self._marker_tokens]
        return f"({' | '.join(parts)})* {self.literal(marker)}"

    def _define(self, key: Hashable, prefix: str, options: str, body: Callable[[], str]) -> str:
        if key not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}{options}: {body()}")
        return self._names[key]
