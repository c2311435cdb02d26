"""Reads a reply as its format lays it out: a thought, an answer and calls."""

from ....protocol.events import Channel
from ..formats.call_parser import read_calls
from ..formats.calls import Calls
from ..formats.cursor import Ended, Reading
from ..formats.format import Format, Opening
from ..formats.markers import NAME, TAG, trailing_space
from .router import EndOfReply, Passage, Router
from .thought_calls import ThoughtCalls


class Reader:
    """The parser of a whole reply. `read` yields to wait for a token, and raises `Ended` at the end."""

    def __init__(self, router: Router, format: Format) -> None:
        self._router, self._cursor, self._expected = router, router.cursor, router.expectation
        self._format, self._thought = format, format.thought
        self._calls = format.calls if router.expectation.tools.schemas else None  # or else a call is text
        self._newline = "" if format.bridge else "\n"  # what the format may write next to its markers
        self._has_closed = self._expected.opening in (Opening.CLOSE, Opening.AFTER_THOUGHT)

    def read(self) -> Reading[None]:
        cursor, opening, wrapper = self._cursor, self._expected.opening, self._format.answer
        leading = self._newline if opening is Opening.CLOSE else ""
        if opening is Opening.THOUGHT:
            yield from self._read_thought()
            leading = self._newline
        elif opening is Opening.ANSWER:
            yield from self._read_answer("", "", wrapped=True)
        while True:
            self._router.phase = None
            space = yield from cursor.skip()
            if wrapper.open and (yield from cursor.accept(wrapper.open)):
                yield from cursor.accept(trailing_space(wrapper.open), exact=True)
                yield from self._read_answer("", "", wrapped=True)
            elif (yield from self._accept_thought()):
                yield from self._read_thought()
            elif not (yield from self._accept_seam()):
                text = yield from self._read_first_calls()
                if cursor.cut_off and (text or cursor.unread) and wrapper.open and not wrapper.optional:
                    raise Ended  # inside a message's header
                if text is not None:
                    yield from self._read_answer(leading, space + text, wrapped=not wrapper.open)
            leading = self._newline

    def _accept_seam(self) -> Reading[bool]:
        """Consumes a marker that only leads from one passage to the next."""
        cursor, bridge = self._cursor, self._format.bridge
        close = self._thought.close if self._thought and (self._has_closed or bridge) else ""
        last_tag = self._calls.last_tag if self._calls and self._router.whole_calls else ""  # written twice
        if (yield from cursor.accept(*filter(None, (close, self._format.sign_off, last_tag, bridge)))):
            return True
        if (yield from cursor.peek(*TAG.findall(bridge)[:1])):
            raise Ended if cursor.cut_off else EndOfReply  # another role's turn
        return False

    # The thought

    def _accept_thought(self) -> Reading[bool]:
        if self._thought is None:
            return False
        opener = self._thought.open
        # A marker with a label, as in `<|channel>thought`, opens a thought without the label too.
        tag = TAG.match(opener.strip())
        alone = [tag[0]] if tag and sum(tag[0] in text for text in self._format.texts) == 1 else []
        if not (yield from self._cursor.accept(opener, *alone)):
            return False
        self._router.phase = None
        if opener.rstrip()[-1].isalnum():
            yield from self._cursor.accept(trailing_space(opener), exact=True)
        return True

    def _read_thought(self) -> Reading[None]:
        assert self._thought
        cursor, router = self._cursor, self._router
        router.phase = Channel.REASONING
        yield from cursor.accept(self._thought.open)  # some models write it although the prompt did
        text = Passage(router.reasoning, self._newline, hold_newlines=bool(self._newline))
        calls = ThoughtCalls(router, self._calls, text) if self._calls and self._calls.opener else None
        try:
            yield from cursor.until((self._thought.close,), calls.write if calls else text.write)
        except Ended:
            made = calls.end(unclosed=not cursor.cut_off) if calls else []
            for call in made:
                router.call(call)
            if not made:
                text.flush()
            raise
        if calls:
            calls.end(unclosed=False)
        router.phase, self._has_closed = None, True

    # The answer

    def _read_answer(self, leading: str, start: str, wrapped: bool) -> Reading[None]:
        """Returns at the end of the answer's wrapper or message, or after calls."""
        cursor, expected, wrapper = self._cursor, self._expected, self._format.answer
        spaced_end = "\n" in wrapper.close
        text = Passage(
            self._router.content,
            expected.padding if expected.constrained else leading,
            hold_newlines=not expected.constrained and (spaced_end or self._calls is not None),
        )
        closers = [closer for closer in (wrapper.close * wrapped, self._format.message_end) if closer.strip()]
        try:
            self._router.phase = Channel.CONTENT
            text.write(start)
            while True:
                self._router.phase = Channel.CONTENT
                thought_markers, call_starts = self._thought_markers(), self._call_starts()
                markers = [*closers, *thought_markers, *call_starts]
                if expected.constrained:  # any text may belong to the value, so only a control token ends it
                    markers = [closer for closer in closers if cursor.markers.spell(closer) != closer]
                found = yield from cursor.seek(markers, text.write)
                if found.text in call_starts:
                    failed = yield from self._read_calls()
                    if failed is None:
                        return
                    text.write(failed or cursor.take(1))
                elif self._thought and found.text == self._thought.open:
                    yield from self._accept_thought()
                    yield from self._read_thought()
                else:
                    cursor.take(len(found.raw))
                    if found.text in closers:
                        # A closing tag that is plain text may also be part of the answer.
                        space = (yield from cursor.skip()) if found.raw == found.text.strip() else ""
                        if found.raw != found.text.strip() or not cursor.unread:
                            return
                        text.write(found.raw + space)
        except Ended:
            if self._router.phase is not Channel.CALL_ARGUMENTS and (cursor.cut_off or not spaced_end):
                text.flush()
            raise

    def _thought_markers(self) -> tuple[str, ...]:
        """The thought's markers that act as such inside an answer. The rest are text that it quotes."""
        if self._thought is None or self._format.bridge:
            return ()
        markers, (opener, close) = self._cursor.markers, (self._thought.open, self._thought.close)
        if self._router.close_was_forced or any(tag in markers.hidden for tag in TAG.findall(opener)):
            return opener, close
        is_token = markers.spell(close) != close
        return (close,) if self._has_closed and is_token else ()  # a stray second close is dropped

    # Calls

    def _call_starts(self) -> tuple[str, ...]:
        """What may start calls inside an answer."""
        calls = self._calls
        if calls is None or (self._format.bridge and calls.bare):
            return ()
        if calls.bare:
            return (calls.separator + calls.head,) if calls.separator.strip() and calls.head else ()
        return calls.opener, *(start for start in calls.unmarked_starts if not start.startswith(NAME))

    def _read_first_calls(self) -> Reading[str | None]:
        """Reads calls in place of an answer. Returns None after calls, or else the text consumed."""
        cursor, calls = self._cursor, self._calls
        if self._router.whole_calls and not cursor.unread:
            raise Ended  # white space after calls is no answer
        if calls is None:
            return ""
        if self._format.may_name_recipient and (named := (yield from cursor.peek(NAME + calls.opener))):
            cursor.take(len(named.slot("name")))
        starts = [*filter(None, [calls.opener]), *calls.unmarked_starts * calls.bare]
        found = yield from cursor.peek(*(start for start in starts if not start.startswith(NAME)))
        named_first = any(start.startswith(NAME) for start in calls.unmarked_starts)
        if not found and named_first and (calls.bare or not self._expected.constrained):
            found = yield from cursor.sees_one_of(self._expected.tools.schemas)
        return (yield from self._read_calls()) if found else ""

    def _parse_calls(self, calls: Calls, marked: bool) -> Reading[None]:
        cursor, router, tools = self._cursor, self._router, self._expected.tools
        if calls.bare and not marked:
            yield from cursor.accept(calls.separator)
        if marked or calls.bare:
            yield from read_calls(calls, cursor, tools, router.call)
        else:  # without their opener, calls are sent only once they have proved to be calls
            for call in (yield from read_calls(calls, cursor, tools.without_grammar())):
                router.call(call)

    def _read_calls(self) -> Reading[str | None]:
        """Returns None after calls, or else the text that turned out to be none."""
        cursor, router, calls = self._cursor, self._router, self._calls
        assert calls
        marked = bool(calls.opener and (yield from cursor.peek(calls.opener)))
        if marked:
            before, router.phase = router.phase, Channel.CALL_ARGUMENTS
            if slip := (yield from cursor.peek(*self._format.json_slips)):
                calls = self._format.json_slips[slip.text]
            router.phase = before
        failed = yield from router.attempt(self._parse_calls(calls, marked), marked)
        if failed is None:
            return None
        only_opener = marked and failed.strip() == cursor.markers.spell(calls.opener)
        if only_opener and router.whole_calls and cursor.ended:
            return None  # the model wrote the opener in place of the last call's closer
        # A string that was never closed runs on into the next call, which may be sound.
        seam = cursor.markers.pattern(calls.tail + calls.close + calls.opener).whole.search(failed, 1)
        if seam and calls.opener and (calls.tail + calls.close).strip():
            start = seam.end() - len(cursor.markers.spell(calls.opener))
            cursor.put_back(failed[start:])
            failed = failed[:start]
        return failed
