"""Splits the end of a tagged call into arguments, where a value holds the layout's own tags.

Such a tag is either part of the value, as in a file about the format, or shows that the model forgot
another. Three readings are tried, from the one that keeps every byte to the one that repairs. A reading is
refused if a value seems to have swallowed an argument or a call.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ..steering.schema import declared_keys, required_keys
from .calls import OpenCall
from .cursor import Found
from .markers import KEY, SYMBOL, Markers, trailing_space, without_last_bracket, without_one_tag

_LAST_CLOSING_TAG = re.compile(r"</([\w.-]{1,64})(=[\w.-]{0,64})?>?\s{0,8}\Z")


@dataclass(frozen=True)
class Tags:
    header: str  # from the start of an argument to its value
    closer: str
    separator: str = ""
    typed_headers: Mapping[str, str] = field(default_factory=dict)  # for other types, where they differ
    wrapper: tuple[str, str] | None = None  # around a string that holds tags, such as CDATA
    item_key: str = ""  # arrays and objects are nested tags, and this is an array item's key
    quoted: bool = False  # strings are JSON too

    @cached_property
    def key_open(self) -> str:
        return self.header.partition(KEY)[0]

    @cached_property
    def headers(self) -> tuple[str, ...]:
        """The ways to write a header. Those with a part forgotten come last."""
        whole = self._whole_headers()
        slips = [slip for each in whole for slip in without_one_tag(each) if slip.startswith(self.key_open)]
        if len(whole) > 1:
            slips.append(self.key_open + KEY + '">')  # the attribute that gives the type was left out
        return *whole, *slips, *without_last_bracket(self.header)

    @cached_property
    def keyless_headers(self) -> tuple[str, ...]:
        """The headers with the tag before the key forgotten."""
        return tuple(header.removeprefix(self.key_open) for header in self._whole_headers())

    def _whole_headers(self) -> list[str]:
        return list(dict.fromkeys((self.header, *self.typed_headers.values())))

    def children(self, markers: Markers, text: str) -> list[tuple[str, str]] | None:
        """The keys and texts of nested tags, or None if the text is not made of them."""
        scanner, children, at = _Scanner(self, markers, text), [], 0
        while text[at:].strip():
            header = scanner.match(self.headers, at)
            closer = header and scanner.balanced_closer(header.match.end(), lambda _: True)
            if not (header and closer):
                return None
            children.append((key_of(header), text[header.match.end() : closer.start()]))
            at = closer.end()
        return children

    def wrong_closer(self, key: str, value: str) -> str:
        """The end of an unclosed value, if it is a tag that stands for the closer: `</KEY>` or `</param>`."""
        tag = _LAST_CLOSING_TAG.search(value)
        if tag is None or re.search(rf"<{re.escape(tag[1])}\b", value):
            return ""
        own = re.findall(r"\w+", self.closer + self.key_open)
        is_closer = tag[1] == key or any(len(tag[1]) > 3 and word.startswith(tag[1]) for word in own)
        return tag[0] if is_closer else ""


@dataclass(frozen=True)
class Argument:
    header: Found | None
    value: str
    closed: bool = True  # its closer was there


def key_of(header: Found) -> str:
    return header.slot("key").strip().strip("\"'")


class _Scanner:
    def __init__(self, tags: Tags, markers: Markers, text: str) -> None:
        self.tags, self.markers, self.text = tags, markers, text
        self.closer = markers.pattern(tags.closer).whole
        self._tag = self.starts((tags.closer, tags.key_open))

    def starts(self, texts: Iterable[str]) -> re.Pattern[str]:
        """Finds the places where one of the texts may start."""
        firsts = "".join(self.markers.pattern(text).firsts for text in texts)
        return re.compile(f"[{re.escape(firsts)}]")

    def match(self, texts: Iterable[str], at: int) -> Found | None:
        at = self.after_space(at)
        matches = ((text, self.markers.pattern(text).whole.match(self.text, at)) for text in texts)
        return next((Found(text, match) for text, match in matches if match), None)

    def after_space(self, at: int) -> int:
        while at < len(self.text) and self.text[at].isspace():
            at += 1
        return at

    def balanced_closer(self, start: int, ends_value: Callable[[int], bool]) -> re.Match[str] | None:
        """The first closer that belongs to no header inside the value."""
        depth = 0
        for tag in self._tag.finditer(self.text, start):
            if closer := self.closer.match(self.text, tag.start()):
                if not depth and ends_value(closer.end()):
                    return closer
                depth = max(0, depth - 1)
            elif self.match(self.tags.headers, tag.start()):
                depth += 1
        return None


class Repair(_Scanner):
    """`text` runs from inside the value of the last of the `keys` to the end of the reply."""

    def __init__(self, tags: Tags, call: OpenCall, keys: list[str], text: str) -> None:
        super().__init__(tags, call.cursor.markers, text)
        self._call, self._keys, self._nested = call, keys, bool(tags.item_key)
        self._declared = declared_keys(call.schema)
        self._next_headers = [tags.separator + header for header in tags.headers]

    def arguments(self) -> list[Argument]:
        """The rest of the open value, the other arguments, and then all from the call's tail on."""
        cursor = self._call.cursor
        if self._call.name in self._call.tools.enforced:
            if arguments := self._split(self._balanced if self._nested else self._flat):
                return arguments
            raise cursor.failure()
        arguments = self._split(self._balanced)
        if arguments and not self._swallows_by_closer(arguments):
            return arguments
        # In a reply that was cut off, the tag that seems forgotten may have been yet to come.
        if not cursor.cut_off:
            arguments = self._split(self._flat)
            if arguments and not (self._swallows_by_closer(arguments) or self._swallows_by_header(arguments)):
                return arguments
            arguments = self._split(self._repaired)
            unclosed = [argument.value for argument in arguments or () if not argument.closed]
            # A missing closer has no certain place among nested tags, or if a token of it is in the value.
            if arguments and not any(self._nested or SYMBOL.search(value) for value in unclosed):
                return arguments
        raise cursor.failure()

    def _split(self, find_end: Callable[[int, set[str]], tuple[int, int] | None]) -> list[Argument] | None:
        """`find_end` gives the end of the value that starts at a place, and the start of what follows."""
        arguments, header, at, given = [], None, 0, set(self._keys)
        while True:
            wrapper = self.tags.wrapper
            wrapped = header and wrapper and self.text.startswith(wrapper[0], at)
            inner_end = self.text.find(wrapper[1], at) if wrapped and wrapper else -1
            end = find_end(max(at, inner_end), given)
            if end is None:
                return None
            value = self.text[at : end[0]]
            if wrapper and inner_end >= 0:
                value = value.removeprefix(wrapper[0]).removesuffix(wrapper[1])
            arguments.append(Argument(header, value, closed=end[0] < end[1]))
            header = self._header(end[1], given)
            if header is None:
                return [*arguments, Argument(None, self.text[end[1] :])]
            given.add(key_of(header))
            padding, at = trailing_space(header.text), header.match.end()
            at += len(padding) if self.text.startswith(padding, at) else 0

    # The readings

    def _balanced(self, start: int, given: set[str]) -> tuple[int, int] | None:
        closer = self.balanced_closer(start, self._ends_value)
        return closer and closer.span()

    def _flat(self, start: int, given: set[str]) -> tuple[int, int] | None:
        closers = self.closer.finditer(self.text, start)
        return next((closer.span() for closer in closers if self._ends_value(closer.end())), None)

    def _repaired(self, start: int, given: set[str]) -> tuple[int, int] | None:
        calls = self._call.calls
        for tag in self.starts((self.tags.closer, self.tags.key_open, calls.tail)).finditer(self.text, start):
            at = tag.start()
            if closer := self.closer.match(self.text, at):
                ends = self._header(closer.end(), given) or self._ends_call(closer.end(), slipped=True)
                return closer.span() if ends else None
            header = self.match(self.tags.headers, at)
            if header and self._is_missing(key_of(header), given):
                return at, at
            if self.match([calls.tail], at) and self._ends_call(at, slipped=False):
                return at, at
        return None

    # What follows a value

    def _header(self, at: int, given: set[str]) -> Found | None:
        if found := self.match(self._next_headers, at):
            return Found(found.text.removeprefix(self.tags.separator), found.match)
        found = self.match(self.tags.keyless_headers, at)
        return found if found and key_of(found) in self._declared - given else None

    def _ends_value(self, at: int) -> bool:
        return bool(self.match(self._next_headers, at)) or self._ends_call(at, slipped=False)

    def _ends_call(self, at: int, slipped: bool) -> bool:
        calls = self._call.calls
        tail = self.match(calls.tails, at)
        if tail is None:
            return False
        end = self.after_space(tail.match.end())
        whole = tail.text == calls.tail
        if end == len(self.text):
            return whole or not self._call.cursor.cut_off
        if self.match((*calls.next_starts, *calls.closes), end):
            return (whole or slipped) and not self._closer_is_orphan(end)
        return whole and not calls.closes and not self._closer_is_orphan(end)

    def _closer_is_orphan(self, at: int) -> bool:
        """Whether the next closer has no header, so that the value must have gone on up to it."""
        closer = None if self._nested else self.closer.search(self.text, at)  # nested tags end alike
        between = self.text[at : closer.start()] if closer else ""
        starts = (self.tags.key_open, *self._call.calls.next_starts)
        return bool(closer) and not any(self.markers.pattern(text).whole.search(between) for text in starts)

    # Signs of a wrong reading

    def _is_missing(self, key: str, given: set[str]) -> bool:
        return key not in given and (key in self._declared or not self._declared)

    def _given(self, arguments: list[Argument]) -> set[str]:
        return {*self._keys, *(key_of(argument.header) for argument in arguments if argument.header)}

    def _swallows_by_closer(self, arguments: list[Argument]) -> bool:
        """A value holds a closer, and an argument that may have come after it is missing."""
        given = self._given(arguments)
        values = [argument.value for argument in arguments[:-1] if self.closer.search(argument.value)]
        if self._nested:
            values = [value for value in values if self.tags.children(self.markers, value) is None]
        if not values:
            return False
        if required_keys(self._call.schema) - given:
            return True
        for value in values:
            first = self.closer.search(value)
            assert first
            if not self.markers.pattern(self.tags.key_open).whole.search(value, 0, first.start()):
                words = re.findall(r"""([\w.-]+)["']?\s*[<>\ud800-\udfff"]""", value[first.end() :][:80])
                if (self._declared - given).intersection(words):
                    return True
        return False

    def _swallows_by_header(self, arguments: list[Argument]) -> bool:
        """A value holds the header of a missing argument, or the end of one call and the start of another."""
        calls, given = self._call.calls, self._given(arguments)
        seams = [tail + start for tail in calls.tails for start in calls.next_starts if tail.strip()]
        seams += [self.tags.closer + calls.separator + calls.head]
        for value in (argument.value for argument in arguments[:-1]):
            found = (
                Found(header, match)
                for header in self.tags.headers
                for match in self.markers.pattern(header).whole.finditer(value)
            )
            keys = [key_of(header) for header in found]
            if any(self._is_missing(key, given) for key in keys):
                return True
            if keys and any(self.markers.pattern(seam).whole.search(value) for seam in seams):
                return True
        return False
