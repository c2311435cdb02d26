"""The text around tool calls, which is the same whichever way the arguments are written.

open  head ARGUMENTS tail  separator  head ARGUMENTS tail  close
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from ..steering.lark import Lark
from .cursor import Cursor, Malformed, Reading
from .markers import ID, NAME, SLOT, TAG, slips_of

Schemas = Mapping[str, Any]
CallSink = Callable[["OpenCall"], object]  # is told each time that a call has grown

_DECODER = msgspec.json.Decoder(float_hook=float)  # 1e999 is JSON too
_ANY_ID = "/[A-Za-z0-9_-]{1,40}/"


@dataclass(frozen=True)
class Toolset:
    schemas: Schemas
    enforced: Collection[str] = ()  # the tools whose calls a grammar has shaped
    checked: Schemas = field(default_factory=dict)  # the schemas that a grammar enforces only in part

    def without_grammar(self) -> "Toolset":
        """For calls that the grammar took for text, so that they must be checked in full."""
        return Toolset(
            self.schemas, (), {**{name: self.schemas[name] for name in self.enforced}, **self.checked}
        )


@dataclass
class OpenCall:
    """A call that is being read. Its arguments get their closing brace only once it is whole."""

    calls: "Calls"
    cursor: Cursor
    tools: Toolset
    sink: CallSink | None
    marked: bool  # it had an opener. If not, it is a call only if it names a known tool
    name: str = ""
    parts: list[str] = field(default_factory=lambda: ["{"])  # of its arguments, as JSON
    parts_sent: int = 0
    whole: bool = False

    @property
    def schema(self) -> Any:
        return self.tools.schemas.get(self.name)

    @property
    def arguments(self) -> str:
        return "".join(self.parts)

    def open(self, name: object) -> None:
        if not isinstance(name, str) or len(name.split()) != 1 or not name.strip().isprintable():
            raise Malformed
        # Models put a namespace before a tool's name, as in `functions.search`.
        spellings = name.strip(), re.split("[.:]", name.strip(), maxsplit=1)[-1]
        known = [spelling for spelling in spellings if spelling in self.tools.schemas]
        if not (known or self.marked):
            raise Malformed
        self.name = (known or spellings)[0]
        self.write("")

    def write(self, text: str) -> None:
        self.parts.append(text)
        if self.name and self.sink:  # arguments may come before the name
            self.sink(self)

    def end(self) -> None:
        parse_json(self.arguments + "}")
        json.loads(self.arguments + "}", object_pairs_hook=_refuse_repeats, parse_int=str)
        self.whole = True
        self.write("}")


class ArgumentLayout(ABC):
    """A way of writing a call's arguments."""

    name: str
    starts: tuple[str, ...] = ()  # what the arguments begin with, where the name is among them
    is_json = False  # if so, llguidance enforces a tool's schema itself. If not, `SchemaRules` does

    @property
    def texts(self) -> tuple[str, ...]:
        """Its fixed text, which may hold control tokens."""
        return ()

    @abstractmethod
    def read(self, call: OpenCall) -> Reading[None]:
        """Parses the arguments, or raises `Malformed`. It opens the call if the head had no name."""

    @abstractmethod
    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        """The grammar of the same span for one tool. With no schema, any arguments will do."""

    @abstractmethod
    def write(self, name: str, arguments: dict[str, Any]) -> str:
        """The same span as the model writes it."""


@dataclass(frozen=True)
class Calls:
    layout: ArgumentLayout
    open: str = ""
    head: str = ""
    tail: str = ""
    separator: str = ""
    close: str = ""
    opener: str = ""  # the start of `open`, or else of `head`, by which calls are told from text
    bare: bool = False  # the opener is absent or optional, so calls can only start a message
    lead: str = ""  # the white space between text and calls

    @property
    def texts(self) -> tuple[str, ...]:
        return self.open, self.head, self.tail, self.separator, self.close, *self.layout.texts

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        written = (
            self.head.replace(ID, str(index)).replace(NAME, name)
            + self.layout.write(name, arguments)
            + self.tail.replace(ID, str(index)).replace(NAME, name)
            for index, (name, arguments) in enumerate(calls)
        )
        return ("" if self.bare and self.opener else self.open) + self.separator.join(written) + self.close

    # What the parsers look for, with the slips that they repair

    @cached_property
    def unmarked_starts(self) -> tuple[str, ...]:
        """How calls begin when there is no opener."""
        start = (self.open + self.head).strip().removeprefix(self.opener).strip()
        return tuple(filter(None, (start + text for text in self.layout.starts or ("",))))

    @cached_property
    def next_starts(self) -> tuple[str, ...]:
        """How a call begins when another came before it."""
        start = SLOT.split(self.head.strip())[0] or self.head.strip()
        if not self.open and self.opener:
            start = self.opener
        separators = [self.separator, *([";", ","] if self.bare and not self.separator.strip() else [])]
        return *(f"{separator} {start or '{'}" for separator in separators), *self.run_on_starts

    @cached_property
    def run_on_starts(self) -> tuple[str, ...]:
        """How a call begins that the model put between the same markers as the one before."""
        if self.open or self.bare or not self.tail.strip():
            return ()
        return tuple(start for start in self.unmarked_starts if not start.startswith(NAME))

    @cached_property
    def last_tag(self) -> str:
        """The tag that closes what the opener began, if there is one."""
        tags = TAG.findall(self.tail + self.close)
        is_own = tags and tags[-1] not in self.open + self.head and not SLOT.search(tags[-1])
        return tags[-1] if is_own else ""

    @cached_property
    def tails(self) -> tuple[str, ...]:
        return self._with_slips(self.tail)

    @cached_property
    def closes(self) -> tuple[str, ...]:
        unlisted = [self.close.removeprefix("]")] if self.close.startswith("]") else []
        return tuple(filter(str.strip, (*self._with_slips(self.close), *unlisted)))

    def _with_slips(self, text: str) -> tuple[str, ...]:
        """The text, and then the ways to forget a tag of it that could not be the start of another call."""
        slips = slips_of(text)
        return text, *(slip for slip in slips if not (slip.strip() and self.head.startswith(slip.strip())))

    @property
    def followers(self) -> tuple[str, ...]:
        """Other texts that may follow a call, and so show that it has ended."""
        return tuple(filter(None, (self.opener, *TAG.findall(self.separator)[:1])))

    # The grammar

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        """From just after the opener to the end of the calls."""
        in_head = "" if self.open else self.opener
        head = self.head.lstrip().removeprefix(in_head)

        def call_rule(name: str) -> str:
            arguments = self.layout.rule(lark, name, tools[name])
            return f"{_filled(lark, head, name)} {arguments} {_filled(lark, self.tail, name)}"

        call = lark.choice(map(call_rule, tools))
        more = ""
        if parallel and (self.separator or not self.bare):
            more = f"({lark.loose(self.separator + ' ')} {lark.literal(in_head)} {call})*"
        start = lark.loose(self.open.lstrip().removeprefix(self.opener))
        return f"{start} {call} {more} {lark.loose(self.close + ' ' * bool(more))}"


def _filled(lark: Lark, text: str, name: str) -> str:
    slots = {NAME: lark.quote(name), ID: _ANY_ID}
    return " ".join(slots.get(part) or lark.loose(part) for part in SLOT.split(text))


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise Malformed from None


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key that has two different values, since a client would keep only one of them."""
    members = dict(pairs)
    if len(members) < len(pairs) and any(members[key] != value for key, value in pairs):
        raise Malformed
    return members
