"""Lets a parser read a reply as if it were all there: a parser is a generator that yields for a token."""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..steering.lark import SPACE
from .markers import SYMBOL, Markers, Pattern

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class Ended(Exception):
    """The reply ended while the parser needed more."""


class Malformed(Exception):
    """The text is not what the format allows here."""


@dataclass(frozen=True)
class Found:
    text: str  # the one that was looked for
    match: re.Match[str]

    @property
    def raw(self) -> str:
        return self.match[0]

    def slot(self, group: str) -> str:
        return self.match.groupdict().get(group) or ""


class Cursor:
    """The unread part of a reply, in which each control token is one symbol (see `markers.py`).

    Where a method looks for several texts, the first listed wins.
    """

    def __init__(self, markers: Markers, text: str | None = None) -> None:
        self.markers = markers
        self.unread = text or ""
        self.ended = text is not None
        self.cut_off = False  # ended by the token limit, not by the model
        self.repairs = 0  # how many calls `tagged_repair` has been asked to split
        self._recording: list[str] | None = None

    @property
    def at_end_of_turn(self) -> bool:
        return self.ended and not self.cut_off and not self.unread

    def seek(self, texts: Sequence[str], sink: Sink, exact: bool = False) -> Reading[Found]:
        """Streams to the sink up to the first of the texts, which stays unread."""
        patterns = [self.markers.pattern(text, exact) for text in texts]
        firsts = {character for pattern in patterns for character in pattern.firsts}
        while True:
            at, found = len(self.unread), None
            if not firsts.isdisjoint(self.unread):
                at, found = self._search(patterns, firsts)
            if at:
                sink(self.take(at))
            if found:
                return found
            if self.ended:
                raise Ended
            yield

    def until(self, texts: Sequence[str], sink: Sink, exact: bool = False) -> Reading[Found]:
        found = yield from self.seek(texts, sink, exact)
        self.take(len(found.raw))
        return found

    def peek(self, *texts: str, exact: bool = False) -> Reading[Found | None]:
        patterns = [self.markers.pattern(text, exact) for text in texts]
        while True:
            possible, found = self._match(patterns, 0)
            if found or not possible:
                return found
            if self.ended:
                raise Ended
            yield

    def accept(self, *texts: str, exact: bool = False) -> Reading[Found | None]:
        found = yield from self.peek(*texts, exact=exact)
        if found:
            self.take(len(found.raw))
        return found

    def expect(self, *texts: str, exact: bool = False) -> Reading[Found]:
        """Consumes one of the texts, after any white space."""
        yield from self.skip()
        found = yield from self.accept(*texts, exact=exact)
        if found is None:
            raise self.failure()
        return found

    def failure(self) -> Exception:
        """What to raise where the expected text is not there."""
        return Ended() if self.ended else Malformed()

    def sees_one_of(self, words: Collection[str]) -> Reading[bool]:
        """Whether one of the words comes next. They vary by request, so no pattern is compiled for them."""
        while not self.unread.startswith(tuple(words)):
            if self.ended or not any(word.startswith(self.unread) for word in words):
                return False
            yield
        return True

    def skip(self, characters: str = SPACE) -> Reading[str]:
        """Consumes and returns a run of the characters. Afterwards `unread` is empty only at the end."""
        run = []
        while True:
            run.append(self.take(len(self.unread) - len(self.unread.lstrip(characters))))
            if self.unread or self.ended:
                return "".join(run)
            yield

    def characters(self, count: int) -> Reading[str]:
        while len(self.unread) < count:
            if self.ended:
                raise Ended
            yield
        return self.take(count)

    def rest(self) -> Reading[str]:
        """Waits for the end of the reply, and consumes all of it."""
        parts = [self.take(len(self.unread))]
        while not self.ended:
            yield
            parts.append(self.take(len(self.unread)))
        return "".join(parts)

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        if self._recording is not None:
            self._recording.append(text)
        return text

    def put_back(self, text: str) -> None:
        """Undoes the reading of the text, which must be the last that was consumed."""
        self.unread = text + self.unread
        if self._recording and text:
            self._recording = ["".join(self._recording)[: -len(text)]]

    def record(self) -> None:
        self._recording = []

    def recorded(self) -> str:
        """What was consumed since `record`."""
        text, self._recording = "".join(self._recording or ()), None
        return text

    def _search(self, patterns: list[Pattern], firsts: set[str]) -> tuple[int, Found | None]:
        """The first place where a pattern is, or may be once more has arrived."""
        for at, character in enumerate(self.unread):
            if character in firsts:
                possible, found = self._match(patterns, at)
                if possible:
                    return at, found
        return len(self.unread), None

    def _match(self, patterns: list[Pattern], at: int) -> tuple[bool, Found | None]:
        for pattern in patterns:
            if match := pattern.whole.match(self.unread, at):
                return True, Found(pattern.text, match)
            # Half a marker at the end of a reply counts as text, unless it holds a control token and the
            # token limit cut it off.
            may_go_on = not self.ended or (self.cut_off and SYMBOL.search(self.unread, at))
            if may_go_on and pattern.begun.match(self.unread, at):
                return True, None
        return False, None


def finish(parser: Reading[T]) -> T:
    """Runs a parser over a cursor that has all of its text."""
    try:
        next(parser)
    except StopIteration as stop:
        return stop.value
    raise Ended
