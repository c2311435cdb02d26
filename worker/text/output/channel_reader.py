"""Reads a reply that is a series of messages, each with a header that names its channel and recipient."""

import re
from contextlib import suppress

from ....protocol.events import Channel
from ..formats.calls import OpenCall
from ..formats.cursor import Ended, Malformed, Reading
from ..formats.format import Opening
from ..formats.harmony import ChannelFormat
from ..formats.markers import TAG
from .router import EndOfReply, Passage, Router

_LONGEST_HEADER = 400
_BLANKS = re.compile(" *")
_RECIPIENT = re.compile(r"to=([^\s<\ud800-\udfff]+)")


class ChannelReader:
    def __init__(self, router: Router, format: ChannelFormat) -> None:
        self._router, self._cursor, self._format = router, router.cursor, format
        self._start = TAG.findall(format.bridge)[0]
        self._seams = (format.message_end, self._start, format.channel)

    def read(self) -> Reading[None]:
        router, cursor, expected = self._router, self._cursor, self._router.expectation
        phase = {Opening.THOUGHT: Channel.REASONING, Opening.ANSWER: Channel.CONTENT}.get(expected.opening)
        while True:
            router.phase = (yield from self._read_header()) if phase is None else phase
            content = Passage(router.content, expected.padding)
            sink = router.reasoning if router.phase is Channel.REASONING else content.write
            yield from cursor.seek(self._seams, sink)
            router.phase = phase = None
            yield from cursor.accept(self._format.message_end)

    def _read_header(self) -> Reading[Channel]:
        """Returns the channel of the text that follows. A call is read here, with its arguments."""
        cursor, format = self._cursor, self._format
        if not (yield from cursor.accept(format.bridge)) and (yield from cursor.accept(self._start)):
            yield from cursor.skip()
            if not (yield from cursor.peek(format.channel)):
                raise Ended if cursor.cut_off else EndOfReply  # another role's turn
        space = yield from cursor.skip(_BLANKS)
        if not (yield from cursor.peek(format.channel, format.message, "to=")):
            cursor.put_back(space)
            return Channel.CONTENT
        parts: list[str] = []

        def collect(text: str) -> None:
            parts.append(text)
            if "\n" in text or sum(map(len, parts)) > _LONGEST_HEADER:
                raise Malformed

        found = None
        with suppress(Malformed, Ended):
            found = yield from cursor.seek((format.message, "{", format.message_end), collect)
        header = "".join(parts)
        if not found or found.text == format.message_end:
            return Channel.CONTENT if cursor.cut_off else (yield from self._reread_open_header(header))
        yield from cursor.accept(format.message)
        recipients = [name for name in _RECIPIENT.findall(header) if name not in ("assistant", "user")]
        if recipients and (yield from self._read_call(recipients[-1])):
            return Channel.CONTENT
        # Models sometimes name two channels. The last one counts.
        channel = header.rpartition(cursor.markers.spell(format.channel))[2].lstrip()
        return Channel.REASONING if channel.startswith("analysis") else Channel.CONTENT

    def _reread_open_header(self, header: str) -> Reading[Channel]:
        """The marker after the header was forgotten, so the message starts after the channel's name."""
        self._cursor.put_back(header)
        yield from self._cursor.accept(self._format.channel)
        if name := (yield from self._cursor.accept("analysis", "commentary", "final")):
            yield from self._cursor.skip()
        return Channel.REASONING if name and name.text == "analysis" else Channel.CONTENT

    def _read_call(self, recipient: str) -> Reading[bool]:
        router, tools = self._router, self._router.expectation.tools
        name = recipient.removeprefix("functions.")
        if not tools.schemas or (name == recipient and name not in tools.schemas):
            return False  # a built-in tool from the model's training, which the client did not offer
        if (failed := (yield from router.attempt(self._read_arguments(name), marked=True))) is not None:
            router.content(f"to={recipient} {failed}")
        return True

    def _read_arguments(self, name: str) -> Reading[None]:
        cursor, calls = self._cursor, self._format.calls
        assert calls
        call = OpenCall(calls, cursor, self._router.expectation.tools, self._router.call, marked=True)
        call.open(name)
        yield from calls.layout.read(call)
        yield from cursor.skip()
        if not (cursor.at_end_of_turn or (yield from cursor.peek(*self._seams))):
            raise cursor.failure()
        call.end()
