"""Collects a dialect's messages into a neutral `Chat`."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from ...protocol.errors import RequestError
from ...protocol.generation import Chat, Image, Message, Tool, ToolCall
from .wire import encode


@dataclass(frozen=True)
class Attachment:
    """A part of a message that no model is given."""

    kind: str

    @property
    def note(self) -> str:
        return f"[{self.kind} omitted: this model cannot read it]"


class File(Image, frozen=True):
    """It lies among its message's images until `resolve_files` has read it. No worker sees one."""

    name: str = ""
    kind: str = "file"  # what errors call it


@dataclass(frozen=True)
class ToolChange:
    """A part that loads or removes a tool. Without a `definition`, the request declares the tool."""

    name: str
    definition: Tool | None = None
    removed: bool = False


Part = str | Image | Attachment | ToolChange
Role = Literal["system", "developer", "user", "assistant", "tool", "function"]


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    parallel: bool = True
    allowed: Sequence[str] | None = None  # the other tools are left out of the prompt


class Conversation:
    """An attachment in the newest user message is refused. Others become placeholders, so agents go on.

    The tools that are not `deferred` are listed at the start of the prompt, and that list never changes, so
    the cached prefix survives. Any other tool is described in the message that loads it.
    """

    def __init__(self, tools: Sequence[Tool] = (), deferred: Collection[str | None] = ()) -> None:
        for name, count in Counter(tool.name for tool in tools).items():
            if count > 1:
                raise RequestError(f"tools: more than one tool is named {name!r}")
        self._unloaded = set(deferred)
        self._listed = tuple(tool for tool in tools if tool.name not in self._unloaded)
        self._declared = {tool.name: tool for tool in tools}
        self._callable = {tool.name: tool for tool in self._listed}
        self.messages: list[Message] = []
        self._unread: Attachment | None = None

    def add(
        self,
        role: Role,
        parts: Sequence[Part],
        name: str | None = None,
        call_id: str | None = None,
        reasoning: str = "",
        calls: Iterable[ToolCall] = (),
        from_agent: bool = False,
    ) -> None:
        """Each role takes the fields that templates know for it. An agent's attachments are never refused."""
        match role:
            case "system" | "developer" if parts:
                self._append(Message("system"), parts)
            case "user":
                attachments = (part for part in parts if isinstance(part, Attachment))
                self._unread = None if from_agent else next(attachments, None)
                self._append(Message("user", name=name), parts)
            case "assistant":
                # The model wrote these parts as one text, and the prefix cache holds them that way.
                self._append(Message("assistant", reasoning=reasoning, tool_calls=tuple(calls)), parts, "")
            case "tool" | "function":
                self._unread = None  # the model has already acted on the user's message
                self._append(Message("tool", tool_call_id=call_id, name=name), parts)

    @property
    def ends_with_prefill(self) -> bool:
        last = self.messages[-1] if self.messages else None
        return last is not None and last.role == "assistant" and not last.tool_calls

    def chat(self, choice: ToolChoice, template_kwargs: dict[str, Any], continue_last: bool = False) -> Chat:
        if self._unread:
            # Claude Code drops the attachment only if the error has Anthropic's wording.
            raise RequestError(
                f"Could not process {self._unread.kind}: this model cannot read it. "
                "Remove it from the last user message."
            )
        if not self.messages:
            raise RequestError("the conversation has no messages")
        named = dict.fromkeys([choice.name] if choice.name else choice.allowed or ())
        self.add("system", [ToolChange(name) for name in named if name in self._unloaded])  # naming loads it
        if unknown := named.keys() - self._callable:
            raise RequestError(
                f"tool_choice: {min(unknown)!r} is not among the tools that the model can call"
            )
        tools, listed = (
            tuple(tool for tool in group if choice.allowed is None or tool.name in named)
            for group in (self._callable.values(), self._listed)
        )
        if choice.mode == "required" and not tools:
            raise RequestError(
                "tool_choice: a call is required, but there are no tools that the model can call"
            )
        listed = listed or tools[:1]  # a template explains how to call only beside a list of tools
        return Chat(
            messages=tuple(self.messages),
            tools=tools,
            listed_tools=None if listed == tools else listed,
            tool_choice=choice.mode,
            required_tool=choice.name,
            parallel_tool_calls=choice.parallel,
            continue_last=continue_last,
            template_kwargs=template_kwargs,
        )

    def _append(self, message: Message, parts: Sequence[Part], separator: str = "\n") -> None:
        if len(parts) == 1 and isinstance(parts[0], str):  # most are, in a history of thousands
            self.messages.append(replace(message, content=parts[0]))
        else:
            self.messages.append(message.with_parts(map(self._readable, parts), separator))

    def _readable(self, part: Part) -> str | Image:
        if isinstance(part, ToolChange):
            return self._change_tools(part)
        return part.note if isinstance(part, Attachment) else part

    def _change_tools(self, change: ToolChange) -> str:
        """Returns what the model is told."""
        name = change.name
        self._unloaded.discard(name)
        tool = change.definition or self._declared.get(name)
        if change.removed or tool is None:
            self._callable.pop(name, None)
            return f"The tool {name} is not available."
        if self._callable.get(name) == tool:
            return f"The tool {name} is available."
        self._declared[name] = self._callable[name] = tool
        definition = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return f"The tool {name} is now available. Call it like any other:\n{encode(definition).decode()}"
