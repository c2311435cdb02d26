"""Builds a grammar in llguidance's Lark. Methods return an expression to use in a rule.

llguidance's lexer is greedy and never backtracks, so free text and the text that ends it must be one
terminal. A marker that is a token is no text, and ends any terminal.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from ....protocol.errors import RequestError
from .schema import Unenforceable, as_arguments, declared_keys, required_keys

SPACE = " \t\r\n"
ANY_TEXT = "/(?s:.*)/"

_PIECES = re.compile(r"[^=]*=|[^=]+")
_MOST_PADDING = 8
_MOST_WORK = 2 << 20  # characters of rules
# Room for any usual indentation, and too little for a model to get lost in.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t]{1,4}|[ \t]?(\r?\n){1,2}[ \t]{0,40}"}


class Lark:
    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._marker_tokens = marker_tokens
        longest_first = sorted(marker_tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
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
            raise Unenforceable("no value can match the schema")
        return self.rule(" | ".join(bodies))

    def quote(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def has_token(self, text: str) -> bool:
        return bool(self._token.search(text))

    def literal(self, text: str) -> str:
        """Fixed text, which may hold markers that are tokens."""
        tokens = self._marker_tokens
        # A name may follow "=" where fixed text does, as in `to=self`, so a terminal ends there.
        parts = (
            part
            for piece in self._token.split(text)
            for part in ([piece] if piece in tokens else _PIECES.findall(piece))
        )
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else self.quote(part) for part in parts)

    def loose(self, text: str) -> str:
        """Fixed text whose white space may vary or be left out, except for a space between two words."""
        parts = re.split(r"((?:(?<!\w) | (?!\w)|[^\S ])\s*)", text)
        return " ".join(self.space() if part.isspace() else self.literal(part) for part in parts)

    def after_space(self, text: str) -> str:
        """Fixed text after any white space, in a place where free text may stand too."""
        before, *rest = self._token.split(text, maxsplit=1)
        if rest or not before:
            return f"{self.space()} {self.literal(text)}"
        return self.terminal(f"{self.space()} {self.quote(before)}")

    def space(self, characters: str = SPACE) -> str:
        escaped = self.quote(characters)[1:-1]
        return f"/[{escaped}]{{1,{_MOST_PADDING}}}/?" if characters else ""

    def json(self, schema: Any) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False))

    def arguments(self, schema: dict[str, Any] | None) -> str:
        """As in the other layouts, a tool that lists its parameters gets no others: its code would fail."""
        schema = as_arguments(schema or {})
        is_plain = schema.keys() <= {"type", "properties", "required", "$defs"}
        if is_plain and (declared := declared_keys(schema)) and required_keys(schema) <= declared:
            schema["additionalProperties"] = False
        return self.json(schema)

    def any_name(self, names: Iterable[str]) -> str:
        return f"({' | '.join(map(self.quote, names))})"

    def containing(self, text: str) -> str:
        return "" if self.has_token(text) else f"{ANY_TEXT} {self.quote(text)} {ANY_TEXT}"

    def starting_with(self, text: str) -> str:
        return "" if self.has_token(text) else rf"/\s*/ {self.quote(text)} {ANY_TEXT}"

    def text(self, pattern: str, excluded: Sequence[str] = ()) -> str:
        """A terminal for the text that matches the pattern and none of the excluded ones."""
        return self.terminal(f"({pattern})" + "".join(f" & ~({other})" for other in excluded if other))

    def text_then(self, pattern: str, ending: str) -> str:
        """Text that does not hold the ending's marker, and then the ending."""
        # The exclusion is costly, and an `enum` would pay for it once for each of its strings.
        is_safe_literal = pattern.startswith('"') and self.quote(ending.strip())[1:-1] not in pattern
        text = self.text(pattern, [] if is_safe_literal else [self.containing(ending.strip())])
        before, *rest = self._token.split(ending, maxsplit=1)
        through = self.terminal(f"{text} {self.quote(before)}") if before else text
        # Unless it is lazy, the lexer looks for a longer match, and gives up if the text has a length limit.
        return f"{through} {self.literal(''.join(rest))}" if rest else self.rule(through, "[lazy]")

    def text_through(self, marker: str, excluded: Sequence[str] = (), mentions: Iterable[str] = ()) -> str:
        """Any text up to and including the marker. It may mention the tokens in the other texts."""
        before, *rest = self._token.split(marker, maxsplit=1)
        others = sorted({token for text in mentions for token in self._token.findall(text)} - {*rest[:1]})
        tokens = " | ".join(map(self.literal, others))
        if not rest:
            return self.rule(self.text(f"{ANY_TEXT} {self.quote(marker)}", excluded), "[lazy]")
        run = self.text("/(?s:.+)/", excluded)
        last = self.text(f"{ANY_TEXT} {self.quote(before)}", excluded) if before else f"{run}?"
        return f"{f'({run}? ({tokens}))*' if tokens else ''} {last} {self.literal(''.join(rest))}"

    def _define(self, key: Hashable, prefix: str, options: str, body: Callable[[], str]) -> str:
        if key not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}{options}: {body()}")
        return self._names[key]
