"""The start of a conversation's next prompt. It is what two very different next turns have in common."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, product

from msgspec.structs import replace

from ....protocol.events import Channel, Piece
from ....protocol.generation import Chat, Generation, Message, ToolCall
from ...text.prompt.history import split_raw_reply
from ..sequence import Request

# Two stand-ins for what is not known yet: the next message, and the ids that the daemon gave to the calls.
_PROBES = ("Aaaaa", "11111")


def reply_message(chat: Chat, pieces: Iterable[Piece]) -> Message:
    """A reply as a client puts it together. A call that was cut off is left out."""
    start = split_raw_reply(chat.messages[-1]) if chat.continue_last else Message("assistant")
    content, reasoning, calls, call = [start.content], [start.reasoning], [], ToolCall("", "", "")
    for channel, run in groupby(pieces, lambda piece: piece.channel):
        texts = [piece.text for piece in run]
        if channel is Channel.CONTENT:
            content += texts
        elif channel is Channel.REASONING:
            reasoning += texts
        elif channel is Channel.CALL_NAME:
            call = ToolCall("", texts[-1], "")
        elif channel is Channel.CALL_ARGUMENTS:
            call = replace(call, arguments=call.arguments + "".join(texts))
        elif channel is Channel.CALL_END:
            calls.append(call)
    return Message("assistant", "".join(content), "".join(reasoning), tuple(calls))


def likely_echoes(reply: Message) -> list[Message]:
    """The forms in which a client may send a reply back, the likeliest first.

    Some drop the thought, or keep it only beside calls, and some trim space. A form that the template renders
    like an earlier one is found in the cache, and costs no pass.
    """
    thoughts = (reply.reasoning, "") if reply.tool_calls else ("", reply.reasoning)
    forms = dict.fromkeys(product((reply.content, reply.content.strip()), thoughts))
    return [replace(reply, content=content, reasoning=thought) for content, thought in forms]


def fingerprint(generation: Generation, chat: Chat) -> list[int]:
    """Hashes of a chat's setting and messages. Its later turns start with them, in any of those forms."""
    texts = [(each.role, split_raw_reply(each).content.strip(), len(each.images)) for each in _history(chat)]
    return [hash((generation.adapter, *(tool.name for tool in chat.template_tools))), *map(hash, texts)]


def _history(chat: Chat) -> Sequence[Message]:
    return chat.messages[:-1] if chat.continue_last else chat.messages


def next_prompt(
    generation: Generation, chat: Chat, reply: Message, prepare: Callable[[Generation], Request]
) -> Request:
    """Its last token may yet join with the text that follows, and is not to be prefilled."""
    blank = Generation(chat, thinking=generation.thinking, adapter=generation.adapter, speculate=False)
    first, second = (prepare(replace(blank, prompt=_followed(chat, reply, probe))) for probe in _PROBES)
    common = first.ensure_sequence().blocks.common_length(second.ensure_sequence().blocks)
    return dataclasses.replace(first, prompt=first.prompt[:common])


def _followed(chat: Chat, reply: Message, probe: str) -> Chat:
    calls = tuple(replace(call, id=f"{probe}{at:04}") for at, call in enumerate(reply.tool_calls))
    results = [Message("tool", probe, tool_call_id=call.id) for call in calls]
    return replace(
        chat,
        messages=(*_history(chat), replace(reply, tool_calls=calls), *(results or [Message("user", probe)])),
        tools=tuple(replace(tool, strict=False) for tool in chat.tools),  # so that no grammar is compiled
        tool_choice="none" if chat.tool_choice == "none" else "auto",
        required_tool=None,
        continue_last=False,
    )
