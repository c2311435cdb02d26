"""The state that a reply's parser writes to: the phase of the reply, and the pieces to send."""

import json
from dataclasses import dataclass, field
from typing import Any

from ....protocol.events import Channel, Piece
from ..formats.calls import OpenCall, Toolset
from ..formats.cursor import Cursor, Ended, Malformed, Reading, Sink
from ..formats.format import Opening
from ..formats.markers import Markers
from .stops import Stops

# A call is sent once it is whole or has this many characters, so a short one that goes wrong is never seen.
HELD_ARGUMENTS = 96


@dataclass(frozen=True)
class Expectation:
    """What a request lets its replies hold."""

    opening: Opening = Opening.ANSWER
    tools: Toolset = field(default_factory=lambda: Toolset({}))  # with none, calls are plain text
    parallel_calls: bool = True
    constrained: bool = False  # a grammar decides the content, so no marker counts inside it
    padding: str = ""  # white space that the grammar allows before its value
    stops: tuple[str, ...] = ()
    checked_answer: Any = None  # the answer's schema, if a grammar enforces only part of it
    prefill: str = ""
    min_indent: int = 0


class EndOfReply(Exception):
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
        """The reply ended with no marker, so the held newlines are text."""
        self._sink("\n" * self._newlines)


class Router:
    def __init__(self, markers: Markers, expectation: Expectation) -> None:
        self.cursor = Cursor(markers)
        self.expectation = expectation
        self.phase: Channel | None = None  # None between passages
        self.pieces: list[Piece] = []
        self.stops = Stops(expectation.stops, expectation.min_indent)
        self.close_was_forced = False
        self.whole_calls = 0
        self._open_call: OpenCall | None = None
        self._answer = [expectation.prefill]  # kept only if it is to be checked

    def reasoning(self, text: str) -> None:
        if text := self.cursor.markers.visible(text):
            self.pieces.append(Piece(Channel.REASONING, text))

    def content(self, text: str) -> None:
        if text := self.stops.feed(self.cursor.markers.visible(text)):
            self._send_content(text)
        if self.stops.matched is not None:
            raise EndOfReply

    def flush_content(self) -> None:
        if held := self.stops.flush():
            self._send_content(held)

    def check_answer(self) -> None:
        self._check("the answer", self.expectation.checked_answer, "".join(self._answer))

    def call(self, call: OpenCall) -> None:
        """Takes a call each time that it has grown, or once when it is whole."""
        self._open_call = None if call.whole else call
        if self.phase is not Channel.REASONING:
            self.phase = Channel.CALL_ARGUMENTS
        if call.whole:
            self._check(f"the call of {call.name!r}", call.tools.checked.get(call.name), call.arguments)
            self._send_call(call)
            self.pieces.append(Piece(Channel.CALL_END, ""))
            self.whole_calls += 1
            self.cursor.record()  # a later failure gives back only the text after this call
            if not self.expectation.parallel_calls:
                raise EndOfReply
        elif call.parts_sent or len(call.arguments) >= HELD_ARGUMENTS:
            self._send_call(call)

    def attempt(self, parser: Reading[object], marked: bool) -> Reading[str | None]:
        """Runs a parser of calls. Returns the text that turned out to be no call, if there is any."""
        before, self.phase = self.phase, Channel.CALL_ARGUMENTS if marked else self.phase
        self.cursor.record()
        try:
            yield from parser
        except (Malformed, Ended) as error:
            if isinstance(error, Ended) and self.cursor.cut_off and (marked or self._open_call):
                self.phase = Channel.CALL_ARGUMENTS
                if self._open_call:
                    self._send_call(self._open_call)
                raise  # the token limit cut the call off, which the finish reason reports
            self.phase, self._open_call = before, None
            return self.cursor.recorded()
        self.cursor.recorded()
        self.phase = None
        return None

    def _send_content(self, text: str) -> None:
        self.pieces.append(Piece(Channel.CONTENT, text))
        if self.expectation.checked_answer is not None:
            self._answer.append(text)

    def _send_call(self, call: OpenCall) -> None:
        if not call.parts_sent:
            self.flush_content()
            self.pieces.append(Piece(Channel.CALL_NAME, call.name))
        text, call.parts_sent = "".join(call.parts[call.parts_sent :]), len(call.parts)
        if self.pieces and self.pieces[-1].channel is Channel.CALL_ARGUMENTS:
            self.pieces[-1].text += text
        elif text:
            self.pieces.append(Piece(Channel.CALL_ARGUMENTS, text))

    def _check(self, subject: str, schema: Any, value: str) -> None:
        """Asks the daemon to validate a value against its schema, if it has one."""
        if schema is not None:
            self.pieces.append(Piece(Channel.CHECK, json.dumps([subject, schema, value])))
