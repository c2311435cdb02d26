"""Finds how a template writes calls, and checks that the parser reads them back."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..call_parser import read_calls
from ..calls import Calls, OpenCall, Toolset
from ..cursor import Cursor, Ended, Malformed, finish
from ..format import Format
from ..markers import ID, NAME, SLOT, TAG, Markers, leading_space, trailing_space
from .layouts import find_layout
from .samples import ANSWER, ARGUMENTS, IDS, KEYS, NAMES, TOOLS, VALUES, Samples, after, tools_for

_VALUES = ("Two words", 12, True, ["x", "y"], {"zqinner": "3"})
_EVERY_TYPE: dict[str, Any] = dict(zip(KEYS, _VALUES, strict=True))
_PUNCTUATION = ' \t\r\n[{("`'


def find_calls(samples: Samples, format: Format) -> tuple[Calls | None, str]:
    """Also returns what the template writes after the calls to end the turn."""

    def written(*arguments: dict[str, Any]) -> str:
        text = _calls_text(samples, format, *arguments)
        return re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))

    if VALUES[0] not in written(ARGUMENTS) or not (found := find_layout(samples, written)):
        return None, ""
    # The text before, between and after the arguments of two calls, or else of one.
    layout, arguments = found[0], _numbered(found[1])
    if len(parts := _numbered(written(ARGUMENTS, ARGUMENTS)).split(arguments)) == 3:
        calls, ends = _from_two(samples, Calls(layout), *parts)
    elif len(parts := _numbered(written(ARGUMENTS)).split(arguments)) == 2:
        calls, ends = _from_one(samples, Calls(layout), *parts)
    else:
        return None, ""
    if NAME not in calls.head and not layout.starts:
        return None, ""
    return _with_opener(samples, replace(calls, lead=_lead(samples, format, calls))), ends


def _calls_text(samples: Samples, format: Format, *arguments: dict[str, Any]) -> str:
    """What the template writes for a reply of calls alone, from the first call on."""
    text = samples.calls(*arguments)
    first = min((at for word in (*NAMES, *KEYS, *IDS) if (at := text.find(word)) >= 0), default=0)
    _, _, lead = samples.align(samples.prompt(tools=TOOLS), text[:first])
    for closer in (format.thought.close if format.thought else "", format.answer.close, format.bridge):
        if closer.strip() and closer.strip() in lead:
            lead = after(lead, closer.strip())
    if format.answer.open.strip() and lead.lstrip().startswith(format.answer.open.lstrip()):
        lead = after(lead, format.answer.open.lstrip())
    return lead + text[first:].replace(format.sign_off, "")


def _numbered(text: str) -> str:
    """A call's number, as in `functions.name:0`, is an id too."""
    return re.sub(r"(?<![\w.])\d(?![\w.])|(?<=[_:])\d(?![\w.])", ID, text)


def _from_two(samples: Samples, calls: Calls, start: str, middle: str, end: str) -> tuple[Calls, str]:
    head = samples.common_end(start, middle).lstrip()
    middle = middle.removesuffix(head)
    tail = samples.common_start(middle, end).rstrip()
    separator, opening = middle.removeprefix(tail), start.removesuffix(head)
    opening = "" if opening.strip() in ("", separator.strip()) else opening.lstrip()
    if not opening and leading_space(start) == " " and separator.endswith(" "):
        head, separator = " " + head, separator[:-1]  # the prompt stops short of this space
    close, ends = _cut_at_end(samples, end.removeprefix(tail)) if opening else ("", end.removeprefix(tail))
    return replace(calls, open=opening, head=head, tail=tail, separator=separator, close=close), ends


def _from_one(samples: Samples, calls: Calls, start: str, end: str) -> tuple[Calls, str]:
    start, (rest, ends) = start.lstrip(), _cut_at_end(samples, end)
    markers = samples.markers(rest)
    if not ends and markers and samples.markers(samples.trailer):
        rest, marker, trailer = rest.rpartition(markers[-1])  # a call ends the turn with a token of its own
        ends = marker + trailer
    opening, bracket, head = start.rpartition("[")
    if bracket and head.strip() in ("", NAME) and rest.lstrip().startswith("]"):
        return replace(calls, open=opening + bracket, head=head.strip(), separator=", ", close=rest), ends
    return replace(calls, head=start, tail=rest), ends


def _cut_at_end(samples: Samples, text: str) -> tuple[str, str]:
    ends = {*samples.ends, *samples.markers(samples.trailer)[-1:]}
    atoms = samples.atoms(text)
    at = next((at for at, atom in enumerate(atoms) if atom in ends), len(atoms))
    return "".join(atoms[:at]).rstrip(), "".join(atoms[at:])


def _lead(samples: Samples, format: Format, calls: Calls) -> str:
    text = samples.calls(ARGUMENTS, content=ANSWER)
    if not 0 <= text.find(ANSWER) < text.find(VALUES[0]):
        return trailing_space(calls.separator) if not calls.open and not format.bridge else ""
    return leading_space(after(text, ANSWER).removeprefix(format.answer.close.strip()))


def _with_opener(samples: Samples, calls: Calls) -> Calls:
    """The opener runs through the first marker, or else is the text before the first slot."""
    text = SLOT.split((calls.open or calls.head).strip())[0]
    opener = ""
    for atom in samples.atoms(text):
        opener += atom
        is_tag = samples.is_marker(atom) and (TAG.fullmatch(atom) or atom[-1] in ">]")
        if is_tag and atom not in calls.tail + calls.close:
            return replace(calls, opener=opener)
    opener = opener.partition("\n")[0].rstrip(None if opener[:1] == "<" else _PUNCTUATION)
    # In a message's header, as in `to=name`, plain words also start other things.
    if opener and (opener[0] == "<" or samples.markers(opener) or not samples.bridge_in(calls.separator)):
        return replace(calls, opener=opener)
    return replace(calls, bare=True)


def reads_back(samples: Samples, format: Format, ends: str) -> bool:
    """Whether the parser gets back the calls that the template was given, and nothing else."""
    calls = format.calls
    assert calls
    tools = Toolset({tool.name: tool.parameters for tool in tools_for(_EVERY_TYPE)})
    for arguments in ([_EVERY_TYPE], [ARGUMENTS, _EVERY_TYPE]):
        text = _calls_text(samples, format, *arguments)
        if len(arguments) > 1 and NAMES[1] not in text:
            continue
        cursor = Cursor(Markers({}), text.removesuffix(ends).strip())
        read: list[OpenCall] = []
        with suppress(Malformed, Ended):
            while cursor.unread:
                read += finish(read_calls(calls, cursor, tools))
                finish(cursor.allow(calls.separator))
                finish(cursor.skip())
        expected = list(zip(NAMES, arguments, strict=False))
        if cursor.unread or [(call.name, json.loads(call.arguments)) for call in read] != expected:
            return False
    return True
