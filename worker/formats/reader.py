"""Reads a reply of the usual layout: a thought in tags, text, then calls."""

from collections.abc import Callable
from dataclasses import dataclass

from ...protocol.events import Channel
from ..output.cursor import SPACE, Ended, Reading
from ..output.router import Opening, Passage, Router
from .calls import CallSyntax
from .thought_calls import ThoughtCalls


@dataclass(frozen=True)
class ThoughtTags:
    open: str
    close: str
    label: str = ""  # a word that follows the opening tag
    newline: str = "\n"  # what the format writes around its tags

    @property
    def opener(self) -> str:
        return self.open + self.label + self.newline


class TaggedReader:
    def __init__(self, router: Router, tags: ThoughtTags | None, syntax: CallSyntax | None) -> None:
        self._router, self._cursor, self._expected = router, router.cursor, router.expectation
        self._tags = tags
        self._syntax = syntax if router.expectation.tools else None  # without tools, a call is text

    def read(self) -> Reading[None]:
        cursor, expected, tags = self._cursor, self._expected, self._tags
        newline = tags.newline if tags else ""
        closed = expected.opening in (Opening.CLOSE, Opening.AFTER_THOUGHT)
        leading, space = newline if expected.opening is Opening.CLOSE else "", ""
        thinking = expected.opening is Opening.THOUGHT
        while tags and expected.opening is not Opening.ANSWER:
            if thinking:
                yield from self._read_thought()
                closed, leading = True, newline
            space = yield from cursor.skip()
            thinking = yield from self._accept_opening()
            if not thinking and not (closed and (yield from cursor.accept(tags.close))):
                break
        yield from self._read_answer(expected.padding if expected.constrained else leading, space, closed)

    def _accept_opening(self) -> Reading[bool]:
        assert self._tags
        if not (yield from self._cursor.accept(self._tags.open)):
            return False
        yield from self._skip_label()
        return True

    def _skip_label(self) -> Reading[None]:
        assert self._tags
        self._router.phase = None
        if self._tags.label and (yield from self._cursor.accept(self._tags.label)):
            yield from self._cursor.accept(self._tags.newline)

    def _read_thought(self) -> Reading[None]:
        assert self._tags
        cursor, tags = self._cursor, self._tags
        self._router.phase = Channel.REASONING
        yield from cursor.accept(tags.open)  # some models write it although the prompt did
        text = Passage(self._router.reasoning, tags.newline, hold_newlines=bool(tags.newline))
        calls = ThoughtCalls(self._router, self._syntax, text) if self._syntax else None
        try:
            yield from cursor.until(
                (tags.close,), calls.write if calls else text.write, keep_symbols=bool(calls)
            )
        except Ended:
            if not (calls and calls.end(unclosed=not cursor.cut_off)):
                text.flush()
            raise
        if calls:
            calls.end(unclosed=False)
        self._router.phase = None

    def _read_answer(self, leading: str, space: str, closed: bool) -> Reading[None]:
        cursor, expected, tags, syntax = self._cursor, self._expected, self._tags, self._syntax
        text = Passage(self._router.content, leading, hold_newlines=bool(syntax and "\n" in syntax.padding))
        try:
            if syntax and (syntax.bare or expected.constrained) and expected.opening is not Opening.ANSWER:
                space += yield from cursor.skip()
                if (yield from self._read_first_calls(syntax, lambda raw: text.write(space + raw))):
                    text = Passage(self._router.content)
                space = ""
            text.write(space)
            while True:
                self._router.phase = Channel.CONTENT
                marker = yield from cursor.until(self._answer_markers(closed), text.write)
                if tags and marker == tags.open:
                    yield from self._skip_label()
                    yield from self._read_thought()
                    closed = True
                elif syntax and marker == syntax.opener:
                    parser = syntax.read(cursor, expected.tools, self._router)
                    if (yield from self._router.call(parser, marker, text.write)):
                        text = Passage(self._router.content, "\n", hold_newlines=True)
                        self._router.phase = None
                        space = yield from cursor.skip()
                        if cursor.unread and not (yield from cursor.sees(marker)):
                            text.write(space)
        except Ended:
            if self._router.phase is not Channel.CALL_ARGUMENTS:
                text.flush()
            raise

    def _read_first_calls(self, syntax: CallSyntax, sink: Callable[[str], None]) -> Reading[bool]:
        """Reads calls where they can only take the place of the answer. Returns whether there was one."""
        cursor = self._cursor
        while True:
            opener = syntax.opener if (yield from cursor.accept(syntax.opener)) else ""
            if not opener and not (syntax.bare and cursor.unread.startswith("{")):
                if not self._router.whole_calls:
                    sink("")
                break
            parser = syntax.read(cursor, self._expected.tools, self._router)
            if not (yield from self._router.call(parser, opener, sink)):
                break
            self._router.phase = None
            yield from cursor.skip(SPACE + ";")
        return self._router.whole_calls > 0

    def _answer_markers(self, closed: bool) -> tuple[str, ...]:
        """The markers that count inside an answer. Any other is text, as when the model quotes one."""
        if self._expected.constrained:
            return ()
        markers, found = self._cursor.markers, []
        if self._syntax and not self._syntax.bare:
            found.append(self._syntax.opener)
        if tags := self._tags:
            if self._router.close_was_forced or tags.open in markers.special:
                found += tags.open, tags.close
            elif closed and tags.close in markers.symbols:
                found.append(tags.close)  # a stray second close is dropped
        return tuple(found)
