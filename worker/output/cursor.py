"""Lets a parser read a reply as if it were all there.

A parser is a generator that yields when it needs the next token. A marker that is one token arrives
as a lone surrogate, which no decoded text can hold, so the same letters spelt in ordinary tokens
never match it. A marker that the vocabulary has no token for is matched as text.
"""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from ..prompt.vocabulary import Vocabulary

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_LONGEST_WORD = 256


class Ended(Exception):
    """The reply ended while the parser needed more."""


class Malformed(Exception):
    """The text is not what the format allows here."""


class Markers:
    def __init__(self, names: Iterable[str], vocabulary: Vocabulary) -> None:
        tokens = sorted({name for name in names if vocabulary.ids([name])})
        self.symbols = {name: chr(0xD800 + index) for index, name in enumerate(tokens)}
        self.by_token = {vocabulary.controls[name]: symbol for name, symbol in self.symbols.items()}
        self.special = vocabulary.special
        self._names = {ord(symbol): name for name, symbol in self.symbols.items()}

    def plain(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._names)


class Cursor:
    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.unread = ""
        self.ended = False
        self.cut_off = False  # ended by the token limit, not by the model
        self._recording: list[str] | None = None

    def until(self, needles: tuple[str, ...], sink: Sink, keep_symbols: bool = False) -> Reading[str]:
        """Streams text to the sink up to the first needle, which it consumes and returns."""
        spellings = {self.markers.symbols.get(needle, needle): needle for needle in needles}
        firsts = {spelling[0] for spelling in spellings}
        while True:
            at, found = len(self.unread), None
            if not firsts.isdisjoint(self.unread):
                at, found = self._find(spellings, firsts)
            if at:
                text = self._take(at)
                sink(text if keep_symbols else self.markers.plain(text))
            if found:
                self._take(len(found))
                return spellings[found]
            if self.ended:
                raise Ended
            yield

    def word(self, *needles: str) -> Reading[tuple[str, str]]:
        """A name or key, and the needle that ends it. Gives up early on prose."""
        parts: list[str] = []

        def collect(text: str) -> None:
            parts.append(text)
            if len(parts) > _LONGEST_WORD or "\n" in text:
                raise Malformed

        needle = yield from self.until(needles, collect)
        return "".join(parts), needle

    def sees(self, literal: str) -> Reading[bool]:
        spelling = self.markers.symbols.get(literal, literal)
        while len(self.unread) < len(spelling) and spelling.startswith(self.unread) and not self.ended:
            yield
        return self.unread.startswith(spelling)

    def accept(self, literal: str) -> Reading[bool]:
        seen = yield from self.sees(literal)
        if seen:
            self._take(len(self.markers.symbols.get(literal, literal)))
        return seen

    def expect(self, literal: str) -> Reading[None]:
        """Consumes the literal, after any white space."""
        yield from self.skip()
        if not (yield from self.accept(literal)):
            raise Ended if self.ended else Malformed

    def expect_closer(self, literal: str) -> Reading[None]:
        """Models sometimes end their turn in place of a call's last marker."""
        yield from self.skip()
        if self.unread or self.cut_off:
            yield from self.expect(literal)

    def skip(self, characters: str = SPACE) -> Reading[str]:
        """Consumes and returns a run of the characters. Afterwards `unread` is empty only at the end."""
        run = []
        while True:
            run.append(self._take(len(self.unread) - len(self.unread.lstrip(characters))))
            if self.unread or self.ended:
                return "".join(run)
            yield

    def character(self) -> Reading[str]:
        yield from self.skip("")
        if not self.unread:
            raise Ended
        return self.markers.plain(self._take(1))

    def put_back(self, needle: str) -> None:
        """Undoes the reading of the needle that `until` has just returned."""
        self.unread = self.markers.symbols.get(needle, needle) + self.unread
        if self._recording:
            self._recording.pop()

    def record(self) -> None:
        self._recording = []

    def recorded(self) -> str:
        """What was consumed since `record`."""
        text, self._recording = "".join(self._recording or ()), None
        return self.markers.plain(text)

    def _find(self, spellings: dict[str, str], firsts: set[str]) -> tuple[int, str | None]:
        """The first place where a needle is, or may be once more has arrived."""
        text = self.unread
        for at, character in enumerate(text):
            if character in firsts:
                for spelling in spellings:
                    if text.startswith(spelling, at):
                        return at, spelling
                    if not self.ended and len(text) - at < len(spelling) and spelling.startswith(text[at:]):
                        return at, None
        return len(text), None

    def _take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        if self._recording is not None:
            self._recording.append(text)
        return text
