"""Tells a call that is mentioned in a thought from one that the model made without closing the thought."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..output.cursor import Cursor, Ended, Malformed, Reading
from ..output.router import Passage, Router
from .calls import CallSyntax


class ThoughtCalls:
    """Reads a thought's text, and holds it back for as long as it looks like calls and nothing else."""

    def __init__(self, router: Router, syntax: CallSyntax, reasoning: Passage) -> None:
        self._router, self._syntax, self._reasoning = router, syntax, reasoning
        self._cursor = Cursor(router.cursor.markers)
        self._held: list[Callable[[], None]] = []
        self._parser = self._read()

    def write(self, text: str) -> None:
        self._cursor.unread += text
        next(self._parser)

    def end(self, unclosed: bool) -> bool:
        """Returns whether the thought ended in calls, which have then gone to the router."""
        self._cursor.ended, self._cursor.cut_off = True, not unclosed
        with suppress(Ended):
            next(self._parser, None)
        for step in self._held:
            step()
        return bool(self._held)

    def open_call(self, name: str) -> None:
        self._held.append(partial(self._router.open_call, name))

    def arguments(self, text: str) -> None:
        self._held.append(partial(self._router.arguments, text))

    def end_call(self) -> None:
        self._held.append(self._router.end_call)

    def _read(self) -> Reading[None]:
        cursor, syntax = self._cursor, self._syntax
        while True:
            yield from cursor.until((syntax.opener,), self._reasoning.write)
            cursor.record()
            with suppress(Malformed, Ended):
                while True:
                    yield from syntax.read(cursor, self._router.expectation.tools, self)
                    yield from cursor.skip()
                    if not cursor.unread and not cursor.cut_off:
                        return
                    yield from cursor.expect(syntax.opener)
            self._held.clear()
            self._reasoning.write(syntax.opener + cursor.recorded())
