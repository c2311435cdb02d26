"""Matches the fixed text of a format in a reply that is still arriving.

A control token reaches the parser as a lone surrogate, which no decoded text can hold, so the same letters
spelt in ordinary tokens never match it. A marker that the vocabulary has no token for is matched as text.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

# Slots in a format's fixed text, for a tool's name, a call's id and an argument's key.
NAME, ID, KEY = "\ue000", "\ue001", "\ue002"
SLOT = re.compile(f"([{NAME}{ID}{KEY}])")
_OPENING, _CLOSING = "<«‹◁【⟨〈《", ">»›▷】⟩〉》"
_BRACKETS = _OPENING + _CLOSING
_ANGLED = rf"[{_OPENING}]/?[|｜\w{NAME}{KEY}][^{_BRACKETS}\n]*[{_CLOSING}]"
_SQUARE = rf"\[/?[A-Za-z][\w =:{NAME}{KEY}-]+\]"
TAG = re.compile(rf"<<{_ANGLED}>>|<{_ANGLED}>|\[{_SQUARE}\]|{_ANGLED}|{_SQUARE}")

SYMBOL = re.compile("[\ud800-\udfff]")

_SYMBOLS = range(0xD800, 0xE000)
_NAME_ENDS = _BRACKETS + r"""\s"'(){}\[\],\ud800-\udfff"""
_SLOTS = {
    NAME: f"[^{_NAME_ENDS}]{{1,256}}",
    ID: f"[^{_NAME_ENDS}]{{0,64}}",
    KEY: r"[^/<>\s\ud800-\udfff][^<>\n\ud800-\udfff]{0,255}?",
}
_GAP = r"\s{0,64}+"


@dataclass(frozen=True)
class Pattern:
    text: str  # as the format has it
    whole: re.Pattern[str]
    begun: re.Pattern[str]  # also matches a beginning of the text that runs to the end of the input
    firsts: str  # the characters that it can start with, unless it starts with a slot


@dataclass(frozen=True)
class Found:
    text: str  # the one that was looked for
    match: re.Match[str]

    @property
    def raw(self) -> str:
        return self.match[0]

    def slot(self, group: str) -> str:
        return self.match.groupdict().get(group) or ""


class Markers:
    """`tokens` are the control tokens, those of the format first. The `hidden` never reach a client."""

    def __init__(self, tokens: Mapping[str, int], hidden: Collection[str] = ()) -> None:
        self._symbols = {token: chr(code) for token, code in zip(tokens, _SYMBOLS, strict=False)}
        # What the parser gets for each id. There are only 2,048 symbols, so further tokens are read as text.
        self.by_id = {
            id: self._symbols.get(token, "" if token in hidden else token) for token, id in tokens.items()
        }
        self.hidden = hidden
        self._plain = {ord(symbol): token for token, symbol in self._symbols.items()}
        self._visible = {code: "" if token in hidden else token for code, token in self._plain.items()}
        self._patterns: dict[tuple[str, bool], Pattern] = {}

    def plain(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._plain)

    def visible(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._visible)

    def spell(self, text: str) -> str:
        """The text as the parser would receive it."""
        for token in sorted((token for token in self._symbols if token in text), key=len, reverse=True):
            text = text.replace(token, self._symbols[token])
        return text

    def find_all(self, texts: Iterable[str], within: str) -> Iterator[Found]:
        return (Found(text, match) for text in texts for match in self.pattern(text).whole.finditer(within))

    def pattern(self, text: str, exact: bool = False) -> Pattern:
        """Unless it is exact, white space and the kind of quote may vary, and slots are filled."""
        if (pattern := self._patterns.get((text, exact))) is None:
            spelt = self.spell(text if exact else text.strip())
            units = [re.escape(character) for character in spelt] if exact else _loose_units(spelt)
            begun = "".join(unit if unit == _GAP else rf"(?:{unit}|\Z)" for unit in units)
            firsts = "\"'" if spelt[:1] == '"' and not exact else spelt[:1]
            pattern = Pattern(text, re.compile("".join(units)), re.compile(begun), firsts)
            self._patterns[text, exact] = pattern
        return pattern


def _loose_units(text: str) -> list[str]:
    units: list[str] = []
    groups = {NAME: "name", KEY: "key"}
    for at, character in enumerate(text):
        spaced = character.isspace() or (at and _may_have_gap(text[at - 1], character))
        if spaced and units[-1] != _GAP:
            units.append(_GAP)
        if character in _SLOTS:
            group = groups.pop(character, None)
            units.append(f"(?P<{group}>{_SLOTS[character]})" if group else _SLOTS[character])
        elif not character.isspace():
            units.append("[\"']" if character == '"' else re.escape(character))
    if text.endswith((NAME, ID)):
        units.append(f"(?=[{_NAME_ENDS}])")
    elif text.endswith(KEY):  # no bracket shows where the key ends, so it is one word that ends its line
        units[-1:] = r"(?P<key>[\w.-]{1,256})", r"(?=\n)"
    return units


def _may_have_gap(before: str, after: str) -> bool:
    return (
        before in _CLOSING + "{[,;"
        or after in _OPENING + "{}],"
        or ord(before) in _SYMBOLS
        or ord(after) in _SYMBOLS
    )


def slips_of(text: str) -> list[str]:
    """The ways to write the text with one tag forgotten, or the bracket of a last `<parameter=KEY>`."""
    tags = (tag for tag in TAG.finditer(text) if not SLOT.search(tag[0]))
    slips = [text[: tag.start()] + text[tag.end() :] for tag in tags]
    return [*slips, text.rstrip()[:-1] + "\n"] if text.rstrip().endswith((NAME + ">", KEY + ">")) else slips


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
