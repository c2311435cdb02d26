"""What a way of writing tool calls must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from ..output.cursor import Cursor, Malformed, Reading
from ..steering.lark import Lark

Schemas = Mapping[str, Any]

_DECODER = msgspec.json.Decoder(float_hook=float)  # 1e999 is JSON too


class CallSink(Protocol):
    def open_call(self, name: str) -> None: ...
    def arguments(self, text: str) -> None: ...
    def end_call(self) -> None: ...


class CallSyntax(ABC):
    opener: str
    markers: tuple[str, ...]  # all that may be single tokens, the opener included
    bare = False  # a call needs no opener, and so can only start the answer
    padding = "\n"  # what the format writes between text and a call

    @abstractmethod
    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        """Parses from just after the opener to the end of the call, or raises `Malformed`."""

    @abstractmethod
    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        """The grammar of the same span for one tool. With no schema, any arguments will do."""


def tool_name(text: object) -> str:
    if not isinstance(text, str) or len(text.split()) != 1 or not text.strip().isprintable():
        raise Malformed
    return text.strip()


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise Malformed from None
