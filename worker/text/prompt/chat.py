"""Renders a conversation, and says where in a reply the prompt leaves off."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Image, Message, Thinking
from ..formats.common import COMMON_CALLS, describe_tools
from ..formats.format import Format, Opening
from ..formats.markers import SLOT
from .abilities import Abilities
from .entries import Entries, Entry, ShapedTemplate
from .escape import END_OF_PREFILL, REMARK, Escaper
from .history import RAW_CLOSE, fit, split_raw_reply
from .template import WhenSlow
from .thinking import QUESTION, ThinkingControls

MAX_MESSAGES = 10_000  # some templates take time in the square of their number

_RESERVED = ("messages", "tools", "add_generation_prompt")
_REMARK = re.compile(REMARK.format(r"(\d+)"))
_DEFAULT_SYSTEM = Message("system", "You are a helpful assistant.")


@dataclass(frozen=True)
class Rendered:
    text: str
    opening: Opening
    prefill: str = ""  # the part of the answer that the caller wrote


class ChatRenderer:
    def __init__(self, shaped: ShapedTemplate, format: Format, escaper: Escaper) -> None:
        self._template, self._format, self._escaper = shaped.template, format, escaper
        self._entries = Entries(shaped, escaper)
        # A model that is taught the common format must not also see what the template writes for calls.
        self._abilities = Abilities(shaped, use_its_calls=format.calls is not COMMON_CALLS)
        self.controls = ThinkingControls(shaped, format)
        self._request_to_think = self._find_request_to_think(shaped)

    def render(self, chat: Chat, thinking: Thinking, when_slow: WhenSlow | None = None) -> Rendered:
        messages = list(chat.messages)
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise RequestError(f"a conversation must have from 1 to {MAX_MESSAGES} messages")
        if self._format.thought:
            messages = [split_raw_reply(message) for message in messages]
        if not chat.continue_last:
            return self._new_turn(chat, thinking, messages, when_slow)

        last, written = messages[-1], chat.messages[-1].content
        if last.role != "assistant" or last.tool_calls:
            raise RequestError("only a last assistant message without tool calls can be continued")
        raw = last.content != written
        if last.content or (raw and RAW_CLOSE in written):
            whole = self._text(chat, thinking, messages, when_slow, continued=True)
            text, found, _ = whole.rpartition(END_OF_PREFILL)
            if not found:
                raise RequestError("the model's chat template cannot continue an assistant message")
            return Rendered(text, Opening.ANSWER, last.content)
        turn = self._new_turn(chat, thinking, messages[:-1], when_slow)
        if not (self._format.thought and (last.reasoning or raw)):
            return turn
        opener = "" if turn.opening is Opening.THOUGHT else self._format.thought.open
        return Rendered(turn.text + opener + self._escaper.text(last.reasoning), Opening.THOUGHT)

    def preamble(self, chat: Chat, thinking: Thinking) -> str:
        """A prompt that starts like every other with this system prompt and these tools, if it has any."""
        if not chat.tools and chat.messages[0].role != "system":
            return ""
        lead = next((at for at, message in enumerate(chat.messages) if message.role != "system"), None)
        return self._text(chat, thinking, [*chat.messages[:lead], Message("user", "\ufffd")])

    def images(self, chat: Chat) -> list[Image]:
        """In the order of the prompt, where tool results follow the order of their calls."""
        return [image for message in self._fitted(chat, chat.messages) for image in message.images]

    def _fitted(self, chat: Chat, messages: Sequence[Message]) -> list[Message]:
        if chat.template_tools and self._format.tools_in_system and messages and messages[0].role != "system":
            messages = [_DEFAULT_SYSTEM, *messages]  # the tools are described there
        return fit(messages, self._abilities, bool(chat.template_tools))

    def _new_turn(
        self, chat: Chat, thinking: Thinking, messages: list[Message], when_slow: WhenSlow | None
    ) -> Rendered:
        text = self._text(chat, thinking, messages, when_slow)
        return Rendered(text, self._format.opening(text))

    def _text(
        self,
        chat: Chat,
        thinking: Thinking,
        messages: list[Message],
        when_slow: WhenSlow | None = None,
        continued: bool = False,
    ) -> str:
        messages = self._fitted(chat, messages)
        if not messages:
            raise RequestError("the conversation has no message to reply to")
        entries, remarks = self._entries_of(messages)
        if continued:
            _extend(entries[-1], END_OF_PREFILL)
        tools = self._entries.tools(chat.template_tools)
        if tools and self._format.calls and self._format.tools_in_system:
            _prepend(entries[0], describe_tools(tools, self._format.calls))
            tools = self._entries.tools(())
        if thinking.enabled and self._request_to_think and messages[0].role == "system":
            _prepend(entries[0], self._request_to_think)
        if reserved := [name for name in _RESERVED if name in chat.template_kwargs]:
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]!r}")
        variables = self.controls.variables(thinking) | self._escaper.data(chat.template_kwargs)
        text = self._template.render(
            entries,
            tools,
            variables,
            add_generation_prompt=not continued,
            date=chat.date,
            when_slow=when_slow and (lambda start: when_slow(self._with_remarks(start, remarks))),
        )
        return self._with_remarks(text, remarks)

    def _entries_of(self, messages: list[Message]) -> tuple[list[Entry], dict[int, str]]:
        """Also returns remarks: the texts before calls that the template would lose, by entry."""
        if not self._abilities.calls:
            entries = self._entries.messages(replace(message, tool_calls=()) for message in messages)
            for message, entry in zip(messages, entries, strict=True):
                if message.tool_calls:
                    _extend(entry, self._written_calls(message))
            return entries, {}
        held: list[Message] = []
        remarks: dict[int, str] = {}
        for message in messages:
            if message.tool_calls and message.content and not self._abilities.text_before_call:
                if self._call_start:
                    remarks[len(held)] = self._escaper.text(message.content)
                else:
                    held.append(Message("assistant", message.content))
                message = replace(message, content="")
            held.append(message)
        entries = self._entries.messages(held)
        for place in remarks:
            entries[place]["tool_calls"][0]["function"]["name"] += REMARK.format(place)
        return entries, remarks

    def _written_calls(self, message: Message) -> str:
        """For a template that drops calls: they go into the message's text, as the model writes them."""
        calls = self._format.calls
        assert calls
        escape, arguments = self._escaper.text, self._entries.arguments
        named = [(escape(call.name), arguments(call)) for call in message.tool_calls]
        return (calls.lead if message.content else "") + calls.write(named)

    @property
    def _call_start(self) -> str:
        calls = self._format.calls
        if calls is None or (calls.bare and not self._format.bridge):
            return ""
        return calls.opener or SLOT.split(calls.open + calls.head)[0]

    def _with_remarks(self, prompt: str, remarks: dict[int, str]) -> str:
        """Puts each remark before the call whose name has its mark, and not before a result's copy of it."""
        if not remarks:
            return prompt
        unplaced = dict(remarks)
        first, *rest = _REMARK.split(prompt)
        parts = [first]
        for place, text in zip(rest[::2], rest[1::2], strict=True):
            if remark := unplaced.pop(int(place), ""):
                head, start, call = parts[-1].rpartition(self._call_start)
                parts[-1] = head + self._format.remark(remark) + start + call
            parts.append(text)
        return "".join(parts)

    def _find_request_to_think(self, shaped: ShapedTemplate) -> str:
        """A default system prompt that asks for thinking, as Ministral's does. A caller's own replaces it."""
        thought = self._format.thought
        if thought is None or self.controls.has_switch:
            return ""
        usual = shaped.sample([QUESTION])
        start, found, end = shaped.sample([Message("system", "\ufffd"), QUESTION]).partition("\ufffd")
        if not found or not (usual.startswith(start) and usual.endswith(end)):
            return ""
        default = usual.removeprefix(start).removesuffix(end)
        return default if thought.open.strip() in default else ""


def _prepend(entry: Entry, paragraph: str) -> None:
    content = entry["content"]
    if isinstance(content, str):
        entry["content"] = f"{paragraph}\n\n{content}"
    elif "text" in content[0]:
        content[0]["text"] = f"{paragraph}\n\n{content[0]['text']}"
    else:  # an image comes first
        content.insert(0, {"type": "text", "text": paragraph})


def _extend(entry: Entry, text: str) -> None:
    if isinstance(entry["content"], list):
        entry["content"][-1]["text"] += text
    else:
        entry["content"] = (entry["content"] or "") + text
