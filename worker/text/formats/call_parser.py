"""Parses the text around tool calls, and leaves their arguments to the layout.

A call is whole only once what follows its arguments shows that they have ended. Until then their closing
brace is kept back, so a call that goes wrong never looks whole.
"""

from .calls import Calls, CallSink, OpenCall, Toolset
from .cursor import Cursor, Malformed, Reading
from .markers import ID, NAME, TAG, slips_of


def read_calls(
    calls: Calls, cursor: Cursor, tools: Toolset, sink: CallSink | None = None
) -> Reading[list[OpenCall]]:
    """Parses from the opener, if there is one, to the end of the calls that belong to it."""
    marked = bool(calls.opener and (yield from cursor.accept(calls.opener)))
    if marked and TAG.fullmatch(calls.opener):
        yield from cursor.allow(calls.opener)  # models sometimes write the opener twice
    if rest := calls.open.strip().removeprefix(calls.opener):
        yield from cursor.allow(rest)
    head = calls.head if calls.open else calls.head.strip().removeprefix(calls.opener)
    # An answer may quote a call. With no opener, only a closing marker shows that a call was meant.
    needs_marker = not (marked or calls.bare)
    read: list[OpenCall] = []
    while True:
        read.append(call := OpenCall(calls, cursor, tools, sink, marked and not calls.bare))
        yield from _read_head(call, head)
        yield from calls.layout.read(call)
        closed = yield from _read_tail(call)
        if needs_marker and not (closed or calls.closes):
            raise Malformed
        call.end()
        if not calls.closes:
            if marked and (yield from cursor.peek(*calls.run_on_starts)):
                continue
            if calls.bare and (yield from cursor.peek(*calls.next_starts)):
                yield from cursor.accept(*filter(str.strip, (calls.separator, ";", ",")))
            return read
        yield from cursor.allow(calls.separator)
        found = yield from cursor.allow(*calls.closes)
        if found or not cursor.unread:
            if needs_marker and not (found and found.text == calls.close):
                raise Malformed
            return read


def _read_head(call: OpenCall, head: str) -> Reading[None]:
    if not head.strip():
        return
    heads = [head, *slips_of(head), *(slips_of(head.replace(ID, "")) if ID in head else ())]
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
