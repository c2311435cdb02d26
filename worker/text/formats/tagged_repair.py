"""Splits the end of a tagged call into arguments, where a value holds the layout's own tags.

Such a tag is either part of the value, as in a file about the format, or shows that the model forgot
another. Three readings are tried, from the one that keeps every byte to the one that repairs. A reading is
refused if a value seems to have swallowed an argument or a call.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ..steering.schema import declared_keys, required_keys
from .calls import OpenCall
from .markers import KEY, SYMBOL, Found, Markers, slips_of, trailing_space

_NOT_SPACE = re.compile(r"\S")
_WORD_IN_TAG = re.compile(r"""([\w.-]+)["']?\s*[<>\ud800-\udfff"]""")
_LAST_CLOSING_TAG = re.compile(r"</([\w.-]{1,64})(=[\w.-]{0,64})?>?\s{0,8}\Z")


@dataclass(frozen=True)
class Tags:
    header: str  # from the start of an argument to its value
    closer: str
    separator: str = ""
    typed_headers: Mapping[str, str] = field(default_factory=dict)  # for other types, where they differ
    wrapper: tuple[str, str] = ("", "")  # around a string that holds tags, such as CDATA
    item_key: str = ""  # arrays and objects are nested tags, and this is an array item's key
    quoted: bool = False  # strings are JSON too

    @cached_property
    def key_open(self) -> str:
        return self.header.partition(KEY)[0]

    @cached_property
    def headers(self) -> tuple[str, ...]:
        """The ways to write a header. Those with a part forgotten come last."""
        whole = list(dict.fromkeys((self.header, *self.typed_headers.values())))
        slips = [slip for each in whole for slip in slips_of(each) if slip.startswith(self.key_open)]
        if len(whole) > 1:
            slips.append(self.key_open + KEY + '">')  # the attribute that gives the type was left out
        return *whole, *slips

    @cached_property
    def keyless_headers(self) -> tuple[str, ...]:
        """The headers with the tag before the key forgotten."""
        whole = (self.header, *self.typed_headers.values())
        return tuple(header.removeprefix(self.key_open) for header in whole)

    def children(self, markers: Markers, text: str) -> list[tuple[str, str]] | None:
        """The keys and texts of nested tags, or None if the text is not made of them."""
        scanner, children, at = _Scanner(self, markers, text), [], 0
        while text[at:].strip():
            header = scanner.match(self.headers, at)
            closer = header and next(scanner.outer_closers(header.match.end()), None)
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
    header: Found | None  # None for the value that was already open
    value: str
    closed: bool  # its closer was there
    end: int  # where the text after it starts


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
        return found.start() if (found := _NOT_SPACE.search(self.text, at)) else len(self.text)

    def outer_closers(self, start: int) -> Iterator[re.Match[str]]:
        """The closers that belong to no header inside the value."""
        depth = 0
        for tag in self._tag.finditer(self.text, start):
            if closer := self.closer.match(self.text, tag.start()):
                if not depth:
                    yield closer
                depth = max(0, depth - 1)
            elif self.match(self.tags.headers, tag.start()):
                depth += 1


class Repair(_Scanner):
    """`text` runs from inside the value of the last of the `keys` to the end of the reply."""

    def __init__(self, tags: Tags, call: OpenCall, keys: list[str], text: str) -> None:
        super().__init__(tags, call.cursor.markers, text)
        self._call, self._keys, self._nested = call, keys, bool(tags.item_key)
        self._declared = declared_keys(call.schema)
        self._given: set[str] = set()  # the keys so far, in the reading that is being tried
        self._next_headers = [tags.separator + header for header in tags.headers]

    def arguments(self) -> list[Argument]:
        """The rest of the open value, and the other arguments. Empty if no reading can be trusted."""
        if self._call.name in self._call.tools.enforced:  # a grammar lets no tag be forgotten
            return self._split(self._balanced if self._nested else self._flat)
        arguments = self._split(self._balanced)
        if arguments and not self._swallows_by_closer(arguments):
            return arguments
        if self._call.cursor.cut_off:
            return []  # the tag that seems forgotten may have been yet to come
        arguments = self._split(self._flat)
        if arguments and not (self._swallows_by_closer(arguments) or self._swallows_by_header(arguments)):
            return arguments
        arguments = self._split(self._repaired)
        unclosed = [argument.value for argument in arguments if not argument.closed]
        # A missing closer has no certain place among nested tags, or if a token of it is in the value.
        return [] if any(self._nested or SYMBOL.search(value) for value in unclosed) else arguments

    def _split(self, find_closer: Callable[[int], tuple[int, int] | None]) -> list[Argument]:
        """One reading, or nothing if it fails. `find_closer` takes the place where a value starts."""
        arguments, header, at, self._given = [], None, 0, set(self._keys)
        opening, closing = self.tags.wrapper
        while True:
            wrapped = header and opening and self.text.startswith(opening, at)
            inner_end = self.text.find(closing, at) if wrapped else -1
            if not (span := find_closer(max(at, inner_end))):
                return []
            value = self.text[at : span[0]]
            if inner_end >= 0:
                value = value.removeprefix(opening).removesuffix(closing)
            arguments.append(Argument(header, value, closed=span[0] < span[1], end=span[1]))
            if not (header := self._header(span[1])):
                return arguments
            self._given.add(key_of(header))
            padding, at = trailing_space(header.text), header.match.end()
            at += len(padding) if self.text.startswith(padding, at) else 0

    # The readings

    def _balanced(self, start: int) -> tuple[int, int] | None:
        """The value may hold whole arguments, each with its header and its closer."""
        closers = self.outer_closers(start)
        return next((closer.span() for closer in closers if self._ends_value(closer.end())), None)

    def _flat(self, start: int) -> tuple[int, int] | None:
        """The value may hold single tags, and ends at the first closer that can end it."""
        closers = self.closer.finditer(self.text, start)
        return next((closer.span() for closer in closers if self._ends_value(closer.end())), None)

    def _repaired(self, start: int) -> tuple[int, int] | None:
        """The value holds no tag. If its closer was forgotten, the span is empty."""
        calls = self._call.calls
        for tag in self.starts((self.tags.closer, self.tags.key_open, calls.tail)).finditer(self.text, start):
            at = tag.start()
            if closer := self.closer.match(self.text, at):
                ends = self._header(closer.end()) or self._ends_call(closer.end(), slipped=True)
                return closer.span() if ends else None
            header = self.match(self.tags.headers, at)
            if header and self._is_missing(key_of(header)):
                return at, at
            if self.match([calls.tail], at) and self._ends_call(at, slipped=False):
                return at, at
        return None

    # What follows a value

    def _header(self, at: int) -> Found | None:
        if found := self.match(self._next_headers, at):
            return Found(found.text.removeprefix(self.tags.separator), found.match)
        found = self.match(self.tags.keyless_headers, at)
        return found if found and key_of(found) in self._declared - self._given else None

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
        return bool(closer) and not any(self.markers.find_all(starts, between))

    # Signs of a wrong reading

    def _is_missing(self, key: str) -> bool:
        return key not in self._given and (key in self._declared or not self._declared)

    def _swallows_by_closer(self, arguments: list[Argument]) -> bool:
        """A value holds a closer, and what follows may be a missing argument, or the next call's."""
        key_open = self.markers.pattern(self.tags.key_open).whole
        for value in (argument.value for argument in arguments):
            closer = self.closer.search(value)
            if not closer or (self._nested and self.tags.children(self.markers, value) is not None):
                continue
            if required_keys(self._call.schema) - self._given:
                return True
            if key_open.search(value, 0, closer.start()):
                continue
            rest = value[closer.end() :]
            repeated = self._given & {*map(key_of, self.markers.find_all(self.tags.headers, rest))}
            if repeated or (self._declared - self._given) & {*_WORD_IN_TAG.findall(rest[:80])}:
                return True
        return False

    def _swallows_by_header(self, arguments: list[Argument]) -> bool:
        """A value holds the header of a missing argument, or the end of one call and the start of another."""
        calls = self._call.calls
        seams = [tail + start for tail in calls.tails for start in calls.next_starts if tail.strip()]
        seams += [self.tags.closer + calls.separator + calls.head]
        for value in (argument.value for argument in arguments):
            keys = [key_of(header) for header in self.markers.find_all(self.tags.headers, value)]
            if any(map(self._is_missing, keys)) or (keys and any(self.markers.find_all(seams, value))):
                return True
        return False
