"""Renders a conversation, and says where in a reply the prompt leaves off."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from ...protocol.errors import RequestError
from ...protocol.generation import Chat, Message, Thinking, Tool, ToolCall
from ..formats import Format
from ..output.router import Opening
from .abilities import probe
from .escape import END_OF_PREFILL, Escaper
from .history import RAW_CLOSE, fit, split_raw_reply
from .template import Template

MAX_MESSAGES = 10_000  # some templates take time in the square of their number

_LEVELS = {"minimal": "low", "xhigh": "high", "max": "high"}
_SWITCHES = ("enable_thinking", "thinking")
_RESERVED = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class Rendered:
    text: str
    opening: Opening
    prefill: str = ""  # the part of the answer that the caller wrote


def thinking_switch(chat: Chat, thinking: Thinking) -> bool | None:
    """Whether the request turns thinking on or off. None leaves it to the template."""
    for name in _SWITCHES:
        if isinstance(chat.template_kwargs.get(name), bool):
            return chat.template_kwargs[name]
    return True if thinking.enabled is None and thinking.effort else thinking.enabled


class ChatRenderer:
    def __init__(self, template: Template, format: Format, escaper: Escaper) -> None:
        self._template, self._format, self._escaper = template, format, escaper
        self.has_effort_levels = "reasoning_effort" in template.variables
        self.abilities = probe(
            lambda messages, tools: template.render(
                [self._message(message) for message in messages], [self._tool(tool) for tool in tools]
            )
        )
        self._request_to_think = format.request_to_think(template.render)

    def render(self, chat: Chat, thinking: Thinking) -> Rendered:
        messages = list(chat.messages)
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise RequestError(f"a conversation must have from 1 to {MAX_MESSAGES} messages")
        if self._format.thought:
            messages = [split_raw_reply(message) for message in messages]
        if not chat.continue_last:
            return self._new_turn(chat, thinking, messages)

        last, written = messages[-1], chat.messages[-1].content
        if last.role != "assistant" or last.tool_calls:
            raise RequestError("only a last assistant message without tool calls can be continued")
        raw = last.content != written
        if last.content or (raw and RAW_CLOSE in written):
            text, found, _ = self._text(chat, thinking, messages, continued=True).rpartition(END_OF_PREFILL)
            if not found:
                raise RequestError("the model's chat template cannot continue an assistant message")
            return Rendered(text, Opening.ANSWER, last.content)
        turn = self._new_turn(chat, thinking, messages[:-1])
        if not (self._format.thought and (last.reasoning or raw)):
            return turn
        opener = "" if turn.opening is Opening.THOUGHT else self._format.thought.opener
        return Rendered(turn.text + opener + self._escaper.text(last.reasoning), Opening.THOUGHT)

    def preamble(self, chat: Chat, thinking: Thinking) -> str:
        """A prompt that starts like every other with this system prompt and these tools."""
        lead = next((at for at, message in enumerate(chat.messages) if message.role != "system"), None)
        return self._text(chat, thinking, [*chat.messages[:lead], Message("user", "\ufffd")])

    def _new_turn(self, chat: Chat, thinking: Thinking, messages: list[Message]) -> Rendered:
        text = self._text(chat, thinking, messages)
        return Rendered(text, self._format.opening(text))

    def _text(self, chat: Chat, thinking: Thinking, messages: list[Message], continued: bool = False) -> str:
        messages = fit(messages, self.abilities, bool(chat.tools))
        if not messages:
            raise RequestError("the conversation has no message to reply to")
        entries, remarks = self._entries(messages)
        if continued:
            entries[-1] = self._message(messages[-1], END_OF_PREFILL)
        asked = thinking.enabled or (thinking.enabled is None and thinking.effort)
        if asked and self._request_to_think and messages[0].role == "system":
            entries[0]["content"] = f"{self._request_to_think}\n\n{entries[0]['content']}"
        text = self._template.render(
            entries,
            [self._tool(tool) for tool in chat.tools],
            self._variables(chat, thinking),
            add_generation_prompt=not continued,
            date=chat.date,
        )
        return self._format.insert_remarks(text, remarks) if any(map(any, remarks)) else text

    def _entries(self, messages: list[Message]) -> tuple[list[dict[str, Any]], list[list[str]]]:
        """Also returns, for each call, the text before it that the template would lose or misplace."""
        entries, remarks = [], []
        for message in messages:
            if message.tool_calls and not self.abilities.text_before_call:
                if self._format.call_anchor:
                    remarks.append(
                        [self._escaper.text(message.content)] + [""] * (len(message.tool_calls) - 1)
                    )
                elif message.content:
                    entries.append(self._message(Message("assistant", message.content)))
                message = replace(message, content="")
            entries.append(self._message(message))
        return entries, remarks

    def _message(self, message: Message, ending: str = "") -> dict[str, Any]:
        escape = self._escaper.text
        entry: dict[str, Any] = {"role": message.role, "content": escape(message.content) + ending}
        if message.reasoning:
            entry["reasoning_content"] = entry["thinking"] = escape(message.reasoning)
        if message.tool_calls:
            entry["tool_calls"] = [self._call(call) for call in message.tool_calls]
        if message.tool_call_id is not None:
            entry["tool_call_id"] = escape(message.tool_call_id)
        if message.name:
            entry["name"] = escape(message.name)
        return self._format.adapt_message(entry)

    def _call(self, call: ToolCall) -> dict[str, Any]:
        try:
            arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=dict)
        except msgspec.DecodeError:
            # Clients send back calls that were cut off. Refusing one would end the conversation for good.
            arguments = {"invalid_json": call.arguments}
        function = self._escaper.data({"name": call.name, "arguments": arguments})
        return {"id": self._escaper.text(call.id), "type": "function", "function": function}

    def _tool(self, tool: Tool) -> dict[str, Any]:
        described = {"description": tool.description} if tool.description else {}
        function = {"name": tool.name, **described, "parameters": tool.parameters}
        return {"type": "function", "function": self._escaper.data(self._format.adapt_tool(function))}

    def _variables(self, chat: Chat, thinking: Thinking) -> dict[str, Any]:
        for name in _RESERVED:
            if name in chat.template_kwargs:
                raise RequestError(f"chat_template_kwargs cannot set {name!r}")
        variables: dict[str, Any] = {}
        switch = thinking_switch(chat, thinking)
        if switch is not None:
            variables = dict.fromkeys(_SWITCHES, switch)
        if effort := "low" if switch is False else thinking.effort:
            variables["reasoning_effort"] = _LEVELS.get(effort, effort)
        return variables | self._escaper.data(chat.template_kwargs)
