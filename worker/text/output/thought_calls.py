"""Tells a call that is mentioned in a thought from one that the model made without closing the thought."""

from contextlib import suppress

from ..formats.call_parser import read_calls
from ..formats.calls import Calls, OpenCall
from ..formats.cursor import Cursor, Ended, Malformed, Reading, finish
from .router import Passage, Router


class ThoughtCalls:
    """Reads a thought's text, and holds it back for as long as it looks like calls and nothing else."""

    def __init__(self, router: Router, calls: Calls, reasoning: Passage) -> None:
        self._router, self._calls, self._reasoning = router, calls, reasoning
        self._cursor = Cursor(router.cursor.markers)
        self._parser = self._read()

    def write(self, text: str) -> None:
        self._cursor.unread += text
        next(self._parser)

    def end(self, unclosed: bool) -> list[OpenCall]:
        """Returns the calls in which the thought ended, if it did."""
        self._cursor.ended, self._cursor.cut_off = True, not unclosed
        with suppress(Ended):
            return finish(self._parser)
        return []

    def _read(self) -> Reading[list[OpenCall]]:
        cursor, calls = self._cursor, self._calls
        while True:
            yield from cursor.seek((calls.opener,), self._reasoning.write)
            cursor.record()
            held: list[OpenCall] = []
            with suppress(Malformed, Ended):
                while (yield from cursor.peek(calls.opener)):
                    held += yield from read_calls(calls, cursor, self._router.expectation.tools)
                    yield from cursor.skip()
                    if cursor.at_end_of_turn:
                        return held
            self._reasoning.write(cursor.recorded())
