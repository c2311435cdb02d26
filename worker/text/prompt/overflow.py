"""Refuses a conversation that cannot fit the context, without waiting for a slow template to finish it.

Some templates search all messages for each tool result, and take half a minute for 10,000. Short pieces of
the conversation render in linear time, and their tokens add up to no more than those of the whole.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

from msgspec.structs import replace

from ....protocol.errors import RequestError, context_overflow
from ....protocol.generation import Chat, Message, Thinking, Tool
from .chat import ChatRenderer
from .encoder import PromptEncoder

_PIECE_MESSAGES = 32
_ENDING_CHARACTERS = 256  # covers the messages that end a piece, and the request for a reply
_MARGIN = 1.02  # a cut may change the tokens next to it
_QUESTION, _ANSWER = Message("user", "."), Message("assistant", ".")


def refuse_overflow(
    renderer: ChatRenderer, encoder: PromptEncoder, chat: Chat, thinking: Thinking, context: int, written: str
) -> bool:
    """`written` is the template's text of the whole so far. Returns whether that is too short to tell."""

    def render(messages: Sequence[Message], tools: tuple[Tool, ...] = chat.template_tools[:1]) -> str:
        piece = replace(chat, messages=tuple(messages), listed_tools=tools, continue_last=False)
        try:
            return renderer.render(piece, thinking).text
        except RequestError:
            return ""  # the template may still take the whole

    def count(text: str) -> int:
        encoder.refuse_oversized(text, context)
        return len(encoder.rendered(text))

    if (tokens := count(written)) > _MARGIN * context:
        raise context_overflow(tokens, context)
    pieces = _pieces(chat.messages)
    first, ending = next(pieces)
    if len(first) == len(chat.messages):
        return False
    # A template that shortens a long history starts with the oldest messages. Its pieces would not add up.
    start = render([*first, *ending], chat.template_tools)[:-_ENDING_CHARACTERS]
    if not (start and written.startswith(start)):
        return start.startswith(written)
    # The tokens of what is added to a piece, such as the default system prompt.
    frame = cache(lambda ending: count(render([_QUESTION, *ending])))
    tokens, done = count(start), len(first)
    for piece, ending in pieces:
        if frame(ending):
            tokens += count(render([_QUESTION, *piece, *ending])) - frame(ending)
        done += len(piece)
        if tokens > _MARGIN * context:
            raise context_overflow(tokens * len(chat.messages) // done, context)
    return False


def _pieces(messages: Sequence[Message]) -> Iterator[tuple[Sequence[Message], tuple[Message, ...]]]:
    """Cuts where the assistant starts to speak, so that calls stay with their results.

    Each piece comes with an ending that stands for the later messages, since templates drop the thoughts
    before the last question or answer.
    """
    last_question = max(
        (at for at, pair in enumerate(pairwise(messages), 1) if _may_be_question(*pair)), default=0
    )
    start = 0
    for end in range(1, len(messages) + 1):
        is_last = end == len(messages)
        starts_reply = (
            not is_last and messages[end].role == "assistant" and messages[end - 1].role != "assistant"
        )
        if is_last or (starts_reply and end - start >= _PIECE_MESSAGES):
            yield messages[start:end], (_ANSWER, _QUESTION) if end <= last_question else (_ANSWER,)
            start = end


def _may_be_question(before: Message, message: Message) -> bool:
    """A late system message, or a result without a call, becomes the user's for many templates."""
    answers_call = message.role == "tool" and (before.role == "tool" or before.tool_calls)
    return message.role != "assistant" and not answers_call
