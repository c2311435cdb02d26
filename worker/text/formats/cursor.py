"""Lets a parser read a reply as if it were all there: a parser is a generator that yields for a token."""

import re
import sys
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import TypeVar

from ..steering.lark import SPACE
from .markers import SYMBOL, Found, Markers, Pattern

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

ANYTHING = re.compile(".*", re.DOTALL)
_SPACES = re.compile(f"[{SPACE}]*")


class Ended(Exception):
    """The reply ended while the parser needed more."""


class Malformed(Exception):
    """The text is not what the format allows here."""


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
            places = (at for at, character in enumerate(self.unread) if character in firsts)
            at, found = self._search(patterns, places) or (len(self.unread), None)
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
        while candidate := self._search(patterns, [0]):
            if found := candidate[1]:
                return found
            if self.ended:
                raise Ended
            yield
        return None

    def accept(self, *texts: str, exact: bool = False) -> Reading[Found | None]:
        found = yield from self.peek(*texts, exact=exact)
        if found:
            self.take(len(found.raw))
        return found

    def allow(self, *texts: str) -> Reading[Found | None]:
        """Consumes any white space, and then one of the texts if it is there."""
        yield from self.skip()
        return (yield from self.accept(*texts))

    def expect(self, *texts: str) -> Reading[Found]:
        if found := (yield from self.allow(*texts)):
            return found
        raise self.failure()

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

    def skip(self, run: re.Pattern[str] = _SPACES, most: int = sys.maxsize) -> Reading[str]:
        """Consumes and returns a run of characters, such as `[0-9]*`. It waits until the run has ended."""
        parts = []
        while True:
            match = run.match(self.unread, 0, most)
            parts.append(self.take(match.end() if match else 0))
            most -= len(parts[-1])
            if self.unread or self.ended or not most:
                return "".join(parts)
            yield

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

    def _search(self, patterns: list[Pattern], places: Iterable[int]) -> tuple[int, Found | None] | None:
        """The first of the places where a pattern is. It has no `Found` if the pattern has only begun."""
        for at in places:
            # Half a marker at the end of a reply counts as text, unless it holds a control token and the
            # token limit cut it off.
            may_go_on = not self.ended or (self.cut_off and SYMBOL.search(self.unread, at))
            for pattern in patterns:
                if match := pattern.whole.match(self.unread, at):
                    return at, Found(pattern.text, match)
                if may_go_on and pattern.begun.match(self.unread, at):
                    return at, None
        return None


def finish(parser: Reading[T]) -> T:
    """Runs a parser over a cursor that has all of its text."""
    try:
        next(parser)
    except StopIteration as stop:
        return stop.value
    raise Ended
