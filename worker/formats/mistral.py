"""Mistral: `[TOOL_CALLS]name[CALL_ID]id[ARGS]{...}`. Ministral has no id; older models write a JSON list."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from ..output.cursor import Cursor, Reading
from ..steering.lark import Lark
from .base import Format
from .calls import CallSink, CallSyntax, Schemas, tool_name
from .json_calls import call_object_rule, read_arguments, read_call_object
from .reader import ThoughtTags


class MistralCalls(CallSyntax):
    opener = "[TOOL_CALLS]"
    markers = (opener, "[CALL_ID]", "[ARGS]")
    padding = ""

    def __init__(self, with_id: bool) -> None:
        self._with_id = with_id

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        name, found = yield from cursor.word("[CALL_ID]", "[ARGS]")
        if found == "[CALL_ID]":
            yield from cursor.word("[ARGS]")
        sink.open_call(tool_name(name))
        yield from read_arguments(cursor, sink.arguments)
        sink.end_call()

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        call_id = f"({lark.literal('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?" if self._with_id else ""
        return f"{lark.quote(name)} {call_id} {lark.literal('[ARGS]')} {lark.arguments(schema)}"


class MistralListCalls(CallSyntax):
    opener = "[TOOL_CALLS]"
    markers = (opener,)
    padding = ""

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        yield from cursor.expect("[")
        while True:
            yield from read_call_object(cursor, sink)
            sink.end_call()
            yield from cursor.skip()
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect_closer("]")

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        return f'" "? "[" {call_object_rule(lark, name, "arguments", schema)} "]"'


@dataclass(frozen=True)
class MistralFormat(Format):
    takes_parts: bool = True

    def adapt_message(self, message: dict[str, Any]) -> dict[str, Any]:
        for call in message.get("tool_calls", ()):
            call["id"] = _short_id(call["id"])
        if "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
        if message["role"] == "assistant" and self.takes_parts:
            parts = [{"type": "text", "text": message["content"]}]
            if self.thought and "thinking" in message:
                message["content"] = [{"type": "thinking", "thinking": message["thinking"]}, *parts]
            elif not message["content"]:
                message["content"] = parts  # an empty string is refused
        return message

    def request_to_think(self, render: Callable[[list[dict[str, Any]]], str]) -> str:
        """The default system prompt asks for it, and a caller's own would replace that."""
        prompt = render([{"role": "user", "content": "Hi"}]) if self.thought else ""
        default = prompt.partition("[SYSTEM_PROMPT]")[2].partition("[/SYSTEM_PROMPT]")[0]
        return default if "[THINK]" in default else ""


def mistral_format(template: str) -> Format:
    thought = ThoughtTags("[THINK]", "[/THINK]", newline="") if "[THINK]" in template else None
    recent = "[ARGS]" in template
    calls = MistralCalls(with_id="[CALL_ID]" in template) if recent else MistralListCalls()
    return MistralFormat("mistral", thought, calls, call_anchor="[TOOL_CALLS]", takes_parts=recent)


def _short_id(call_id: str) -> str:
    """The templates take only ids of nine letters and digits."""
    fits = len(call_id) == 9 and call_id.isascii() and call_id.isalnum()
    return call_id if fits else xxhash.xxh64_hexdigest(call_id.encode())[:9]
