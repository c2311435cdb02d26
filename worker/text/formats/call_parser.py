"""Parses the text around tool calls, and leaves their arguments to the layout.

A call is whole only once what follows its arguments shows that they have ended. Until then their closing
brace is kept back, so a call that goes wrong never looks whole.
"""

from .calls import Calls, CallSink, OpenCall, Toolset
from .cursor import Cursor, Malformed, Reading
from .markers import ID, NAME, TAG, without_last_bracket, without_one_tag


class CallList:
    """A sink that keeps the whole calls, as names and JSON."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, str]] = []
        self._name = ""

    def open_call(self, name: str) -> None:
        self._name = name

    def arguments(self, text: str) -> None:
        pass

    def end_call(self, arguments: str) -> None:
        self.calls.append((self._name, arguments))


def read_calls(calls: Calls, cursor: Cursor, tools: Toolset, sink: CallSink) -> Reading[None]:
    """Parses from the opener, if there is one, to the end of the calls that belong to it."""
    marked = bool(calls.opener and (yield from cursor.accept(calls.opener)))
    if marked and TAG.fullmatch(calls.opener):
        yield from cursor.skip()
        yield from cursor.accept(calls.opener)  # models sometimes write the opener twice
    if rest := calls.open.strip().removeprefix(calls.opener):
        yield from cursor.skip()
        yield from cursor.accept(rest)
    head = calls.head if calls.open else calls.head.strip().removeprefix(calls.opener)
    while True:
        call = OpenCall(calls, cursor, tools, sink, marked and not calls.bare)
        yield from _read_head(call, head)
        yield from calls.layout.read(call)
        closed = yield from _read_tail(call)
        # An answer may quote a call. With no opener, only a closing marker shows that a call was meant.
        if not (marked or calls.bare or closed or calls.closes):
            raise Malformed
        call.end()
        if not calls.closes:
            if marked and (yield from cursor.peek(*calls.run_on_starts)):
                continue
            if calls.bare and (yield from cursor.peek(*calls.next_starts)):
                yield from cursor.accept(*filter(str.strip, (calls.separator, ";", ",")))
            return
        yield from cursor.skip()
        if calls.separator.strip():
            yield from cursor.accept(calls.separator)
            yield from cursor.skip()
        found = yield from cursor.accept(*calls.closes)
        if not (marked or calls.bare or cursor.unread or (found and found.text == calls.close)):
            raise Malformed
        if found or not cursor.unread:
            return
        head = calls.head


def _read_head(call: OpenCall, head: str) -> Reading[None]:
    if not head.strip():
        return
    heads = [head, *without_one_tag(head), *without_last_bracket(head)]
    if ID in head:
        heads += without_one_tag(head.replace(ID, ""))
    found = yield from call.cursor.expect(*heads)
    if NAME in head:
        if found.text != head and found.slot("name") not in call.tools.schemas:
            raise Malformed  # the name may have run into what came after the forgotten tag
        call.open(found.slot("name"))


def _read_tail(call: OpenCall) -> Reading[bool]:
    """Returns whether the call's last marker, or its own name in a marker, was there."""
    calls, cursor = call.calls, call.cursor
    space = yield from cursor.skip()
    found = yield from cursor.accept(*calls.tails)
    if found is None:
        raise cursor.failure()
    if found.text == calls.tail and TAG.search(calls.tail):
        return True
    space += yield from cursor.skip()
    if cursor.at_end_of_turn or (yield from cursor.peek(*calls.closes, *calls.next_starts, *calls.followers)):
        return bool(TAG.search(found.text))
    if "\n" in space and cursor.unread[:1].isalpha() and not (calls.tail + calls.close).strip():
        return False
    raise cursor.failure()
