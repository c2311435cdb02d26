"""Turns messages and tools into the dicts that a template reads, in the shapes that it takes."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import msgspec
import xxhash

from ....protocol.errors import RequestError
from ....protocol.generation import Message, Tool, ToolCall
from ....protocol.lru_cache import LruCache
from .escape import Escaper
from .plain_schema import plain_schema
from .template import Template

Entry = dict[str, Any]

_NO_ESCAPES = Escaper(())
_REMEMBERED_TOOL_BYTES = 8 << 20


def usual_switches(on: bool) -> dict[str, Any]:
    return {"enable_thinking": on, "thinking": on}


@dataclass(frozen=True)
class ShapedTemplate:
    """A chat template, with the shapes in which it takes a conversation."""

    template: Template
    reasoning_fields: tuple[str, ...] = ("reasoning_content", "thinking")
    reasoning_as_part: bool = False
    empty_as_part: bool = False  # it fails on an answer that is an empty string
    content_beside_calls: Literal["", None] = ""
    arguments: Literal["object", "text"] = "object"
    ids: Literal["given", "short", "named"] = "given"
    plain_schemas: bool = False  # it walks a tool's schema by hand
    null_type: bool = True  # it can show the type `null`, on which Hermes 3's recurses for ever
    no_tools: tuple[()] | None = None  # what it takes when there are none
    text_as_part: bool = False  # it shows no content that is a plain string
    # A template that takes images knows best where they go. For other roles, `image_text` is put in the text.
    image_roles: tuple[str, ...] = ()
    image_text: str = ""

    def sample(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: dict[str, Any] | None = None,
        prompt: bool = True,
    ) -> str:
        """Renders a conversation to learn what the template does. Empty if it fails."""
        entries = Entries(self)
        try:
            return self.template.render(
                entries.messages(messages), entries.tools(tools), variables, add_generation_prompt=prompt
            )
        except RequestError:
            return ""


class Entries:
    def __init__(self, shapes: ShapedTemplate, escaper: Escaper = _NO_ESCAPES) -> None:
        self._shapes, self._escaper = shapes, escaper
        self._tools: LruCache[bytes, bytes] = LruCache(_REMEMBERED_TOOL_BYTES)

    def messages(self, messages: Iterable[Message]) -> list[Entry]:
        ids: dict[str, str] = {}
        entries, count = [], 0
        for message in messages:
            for call in message.tool_calls:
                ids[call.id] = self._id(call, count)
                count += 1
            entries.append(self._message(message, ids))
        return entries

    def tools(self, tools: Sequence[Tool]) -> list[Entry] | None:
        if not tools:
            return None if self._shapes.no_tools is None else []
        # An agent sends the same tools with every turn. They are kept encoded, as a template may change them.
        given = msgspec.msgpack.encode(tools)
        if (entries := self._tools.get(given)) is None:
            functions = (self._escaper.data(self._function(tool)) for tool in tools)
            entries = msgspec.msgpack.encode([{"type": "function", "function": each} for each in functions])
            self._tools.put(given, entries, len(given) + len(entries))
        return msgspec.msgpack.decode(entries)

    def arguments(self, call: ToolCall) -> dict[str, Any]:
        try:
            arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=dict)
        except msgspec.DecodeError:
            # Clients send back calls that were cut off. Refusing one would end the conversation for good.
            arguments = {"invalid_json": call.arguments}
        return self._escaper.data(arguments)

    def _message(self, message: Message, ids: dict[str, str]) -> Entry:
        shapes, escape = self._shapes, self._escaper.text
        entry: Entry = {"role": message.role, "content": self._text(message)}
        if message.reasoning:
            entry |= dict.fromkeys(shapes.reasoning_fields, escape(message.reasoning))
        if message.tool_calls:
            entry["tool_calls"] = [self._call(call, ids[call.id]) for call in message.tool_calls]
            entry["content"] = entry["content"] or shapes.content_beside_calls
        if message.tool_call_id is not None:
            lone = ToolCall(message.tool_call_id, "", "")
            entry["tool_call_id"] = ids.get(lone.id) or self._id(lone, 0)
        if message.name:
            entry["name"] = escape(message.name)
        parts = [{"type": "text", "text": entry["content"] or ""}]
        if message.images and message.role in shapes.image_roles:
            entry["content"] = [
                {"type": "text", "text": escape(part)} if isinstance(part, str) else {"type": "image"}
                for part in message.parts()
            ]
        elif message.reasoning and shapes.reasoning_as_part:
            entry["content"] = [{"type": "thinking", "thinking": escape(message.reasoning)}, *parts]
        elif shapes.text_as_part or (
            message.role == "assistant" and not message.content and shapes.empty_as_part
        ):
            entry["content"] = parts
        return entry

    def _text(self, message: Message) -> str:
        escape, image = self._escaper.text, self._shapes.image_text
        if not message.images:
            return escape(message.content)
        return "".join(escape(part) if isinstance(part, str) else image for part in message.parts())

    def _call(self, call: ToolCall, call_id: str) -> Entry:
        arguments: Any = self.arguments(call)
        if self._shapes.arguments == "text":
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": self._escaper.text(call.name), "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def _id(self, call: ToolCall, number: int) -> str:
        if self._shapes.ids == "named" and call.name:
            return f"functions.{self._escaper.text(call.name)}:{number}"
        is_short = len(call.id) == 9 and call.id.isascii() and call.id.isalnum()
        if self._shapes.ids == "short" and not is_short:
            return xxhash.xxh64_hexdigest(call.id.encode())[:9]
        return self._escaper.text(call.id)

    def _function(self, tool: Tool) -> Entry:
        by_hand = self._shapes.plain_schemas
        described = {"description": tool.description} if tool.description or by_hand else {}
        parameters = plain_schema(tool.parameters, self._shapes.null_type) if by_hand else tool.parameters
        return {"name": tool.name, **described, "parameters": parameters}


class ImageMarkup:
    """How a vision family writes an image in a prompt."""

    placeholder: ClassVar[str]  # what a chat template writes for an image
    image_token: ClassVar[str]
    markers: ClassVar[tuple[str, ...]] = ()  # the other control tokens around an image
    frame: ClassVar[str] = "{}"  # what a template puts around the placeholder
