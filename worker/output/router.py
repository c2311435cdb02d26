"""The state that a format's parser writes to: the phase of the reply, and the pieces to send."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ...protocol.events import Channel, Piece
from .cursor import Cursor, Ended, Malformed, Markers, Reading, Sink
from .stops import Stops


class Opening(Enum):
    """Where the prompt leaves off."""

    TURN = auto()  # the model may open a thought or answer
    THOUGHT = auto()
    CLOSE = auto()  # straight after the close of a thought
    AFTER_THOUGHT = auto()  # after a close and its newlines
    ANSWER = auto()


@dataclass(frozen=True)
class Expectation:
    """What a request lets its replies hold."""

    opening: Opening = Opening.ANSWER
    tools: Mapping[str, Any] = field(default_factory=dict)  # schemas by name; empty: calls are plain text
    parallel_calls: bool = True
    constrained: bool = False  # a grammar decides the content, so no marker counts inside it
    padding: str = ""  # white space that the grammar allows before its value
    stops: tuple[str, ...] = ()


class Finished(Exception):
    """The parser ends the reply by itself."""


class Passage:
    """Text between markers, less the newlines that the format writes around them."""

    def __init__(self, sink: Sink, leading: str = "", hold_newlines: bool = False) -> None:
        self._sink, self._leading, self._hold_newlines = sink, leading, hold_newlines
        self._newlines = 0

    def write(self, text: str) -> None:
        if self._leading:
            text = text.lstrip(self._leading)
            if not text:
                return
            self._leading = ""
        body = text.rstrip("\n") if self._hold_newlines else text
        if body:
            self._sink("\n" * self._newlines + body)
            self._newlines = 0
        self._newlines += len(text) - len(body)

    def flush(self) -> None:
        """No marker followed, so the held newlines are text."""
        newlines, self._newlines = self._newlines, 0
        if newlines:
            self._sink("\n" * newlines)


class Router:
    def __init__(self, markers: Markers, expectation: Expectation) -> None:
        self.cursor = Cursor(markers)
        self.expectation = expectation
        self.phase: Channel | None = None  # None between passages
        self.pieces: list[Piece] = []
        self.stops = Stops(expectation.stops)
        self.close_was_forced = False
        self.whole_calls = 0
        self.opened_calls = 0

    def reasoning(self, text: str) -> None:
        self.pieces.append(Piece(Channel.REASONING, text))

    def content(self, text: str) -> None:
        if text := self.stops.feed(text):
            self.pieces.append(Piece(Channel.CONTENT, text))
        if self.stops.matched is not None:
            raise Finished

    def flush_content(self) -> None:
        if held := self.stops.flush():
            self.pieces.append(Piece(Channel.CONTENT, held))

    def open_call(self, name: str) -> None:
        self.flush_content()
        self.opened_calls += 1
        self.pieces.append(Piece(Channel.CALL_NAME, name))

    def arguments(self, text: str) -> None:
        if self.pieces and self.pieces[-1].channel is Channel.CALL_ARGUMENTS:
            self.pieces[-1].text += text
        else:
            self.pieces.append(Piece(Channel.CALL_ARGUMENTS, text))

    def end_call(self) -> None:
        self.whole_calls += 1
        self.pieces.append(Piece(Channel.CALL_END, ""))
        if not self.expectation.parallel_calls:
            raise Finished

    def call(self, parser: Reading[None], opener: str, sink: Sink) -> Reading[bool]:
        """Runs a call's parser. What turns out to be no call goes to the sink as it was written."""
        self.phase = Channel.CALL_ARGUMENTS
        self.cursor.record()
        opened = self.opened_calls
        try:
            yield from parser
        except (Malformed, Ended) as error:
            text = opener + self.cursor.recorded()
            surely_a_call = opener or self.opened_calls > opened
            if isinstance(error, Ended) and self.cursor.cut_off and surely_a_call:
                raise  # the finish reason tells of it
            sink(text)
            return False
        self.cursor.recorded()
        return True
