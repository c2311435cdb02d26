"""Collects a dialect's messages into a neutral `Chat`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ...protocol.errors import RequestError
from ...protocol.generation import Chat, Image, Message, Tool, ToolCall


@dataclass(frozen=True)
class Attachment:
    """A part of a message that no model is given."""

    kind: Literal["audio", "video"]


class File(Image, frozen=True):
    """It lies among its message's images until `resolve_files` has read it. No worker sees one."""

    name: str = ""
    kind: str = "file"  # what errors call it


Part = str | Image | Attachment


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    parallel: bool = True


class Conversation:
    """An attachment in the newest user message is refused. Others become placeholders, so agents go on."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._unread: Attachment | None = None

    def system(self, parts: Sequence[Part]) -> None:
        if parts:
            self.messages.append(_message("system", parts))

    def user(self, parts: Sequence[Part], name: str | None = None) -> None:
        self._unread = next((part for part in parts if isinstance(part, Attachment)), None)
        self.messages.append(_message("user", parts, name=name))

    def assistant(self, parts: Sequence[Part], reasoning: str = "", calls: Iterable[ToolCall] = ()) -> None:
        # The model wrote these parts as one text, and the prefix cache holds them that way.
        self.messages.append(_message("assistant", parts, "", reasoning=reasoning, tool_calls=tuple(calls)))

    def tool_result(self, parts: Sequence[Part], call_id: str | None, name: str | None = None) -> None:
        self._unread = None  # the model has already acted on the user's message
        self.messages.append(_message("tool", parts, tool_call_id=call_id, name=name))

    @property
    def ends_with_prefill(self) -> bool:
        last = self.messages[-1] if self.messages else None
        return last is not None and last.role == "assistant" and not last.tool_calls

    def chat(
        self,
        tools: Sequence[Tool],
        choice: ToolChoice,
        template_kwargs: dict[str, Any],
        continue_last: bool = False,
    ) -> Chat:
        if self._unread:
            # Claude Code drops the attachment only if the error has Anthropic's wording.
            raise RequestError(
                f"Could not process {self._unread.kind}: this model cannot read it. "
                "Remove it from the last user message."
            )
        if not self.messages:
            raise RequestError("the conversation has no messages")
        _check_tools(tools, choice)
        return Chat(
            messages=tuple(self.messages),
            tools=tuple(tools),
            tool_choice=choice.mode,
            required_tool=choice.name,
            parallel_tool_calls=choice.parallel,
            continue_last=continue_last,
            template_kwargs=template_kwargs,
        )


def _message(role: Any, parts: Sequence[Part], separator: str = "\n", **fields: Any) -> Message:
    if len(parts) == 1 and isinstance(parts[0], str):
        return Message(role, parts[0], **fields)
    return Message(role, **fields).with_parts(map(_readable, parts), separator)


def _readable(part: Part) -> str | Image:
    return f"[{part.kind} omitted: this model cannot read it]" if isinstance(part, Attachment) else part


def _check_tools(tools: Sequence[Tool], choice: ToolChoice) -> None:
    names = Counter(tool.name for tool in tools)
    for name, count in names.items():
        if count > 1:
            raise RequestError(f"tools: more than one tool is named {name!r}")
    if choice.name is not None and choice.name not in names:
        raise RequestError(f"tool_choice: {choice.name!r} is not among the tools that the model can call")
    if choice.mode == "required" and not tools:
        raise RequestError("tool_choice: a call is required, but there are no tools that the model can call")
