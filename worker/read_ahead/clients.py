"""Which clients come back for another turn, and in what form they send a reply back.

Only hashes are kept of a conversation. One whose history the client has rewritten is not recognised, which is
right: reading it ahead would have been no use either.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from ...protocol.generation import Chat, Generation, Message
from ..prompt.history import split_raw_reply

K = TypeVar("K")
V = TypeVar("V")

_PATIENCE = 4  # new conversations in a row that a client may leave after one reply
_MOST_CLIENTS, _MOST_REPLIES = 256, 4096


@dataclass(frozen=True)
class Turn:
    """A request's place in its conversation."""

    key: int  # of all that its reply follows
    earlier_key: int  # the same for the reply before, if there was one
    earlier: Message | None  # that reply, as it was sent back

    @classmethod
    def of(cls, generation: Generation, chat: Chat) -> "Turn":
        messages = history(chat)
        # Clients drop old thoughts as they go, so those are left out.
        marks = [(each.role, _gist(each), len(each.images)) for each in messages]
        setting = generation.adapter, tuple(tool.name for tool in chat.tools)
        last = next((at for at in reversed(range(len(messages))) if messages[at].role == "assistant"), None)
        earlier = None if last is None else split_raw_reply(messages[last])
        return cls(hash((setting, *marks)), hash((setting, *marks[: last or 0])), earlier)


def history(chat: Chat) -> Sequence[Message]:
    return chat.messages[:-1] if chat.continue_last else chat.messages


def _gist(message: Message) -> int:
    return hash((split_raw_reply(message).content.strip(), *(call.name for call in message.tool_calls)))


@dataclass
class _Habits:
    unanswered: int = 0
    strips: bool = False  # it trims the space around a reply
    # Many send a thought back only while its calls are answered, so this is by whether the reply had calls.
    keeps_thoughts: dict[bool, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class _Sent:
    gist: int
    had_thought: bool
    had_space: bool


class Clients:
    def __init__(self) -> None:
        self._habits: dict[str, _Habits] = {}
        self._replies: dict[int, _Sent] = {}  # by the key of their turn

    def came_back(self, client: str, turn: Turn) -> bool:
        """Learn from a request. Returns whether it carries on from a reply that this worker wrote."""
        sent, echo = self._replies.get(turn.earlier_key), turn.earlier
        if not sent or not echo or _gist(echo) != sent.gist:
            return False
        habits = self._of(client)
        habits.unanswered = 0
        if sent.had_thought:
            habits.keeps_thoughts[bool(echo.tool_calls)] = bool(echo.reasoning)
        if sent.had_space:
            habits.strips = echo.content == echo.content.strip()
        return True

    def echoes(self, client: str, turn: Turn, reply: Message, came_back: bool) -> list[Message]:
        """Note a reply. Returns the forms in which it is likely to come back, which may be none."""
        habits, stripped = self._of(client), reply.content.strip()
        sent = _Sent(_gist(reply), bool(reply.reasoning), stripped != reply.content)
        _remember(self._replies, turn.key, sent, _MOST_REPLIES)
        habits.unanswered += not came_back
        if habits.unanswered > _PATIENCE and not came_back:
            return []
        reply = replace(reply, content=stripped) if habits.strips else reply
        keeps = habits.keeps_thoughts.get(bool(reply.tool_calls)) if reply.reasoning else True
        bare = replace(reply, reasoning="")
        return [bare, reply] if keeps is None else [reply if keeps else bare]

    def _of(self, client: str) -> _Habits:
        return _remember(self._habits, client, self._habits.get(client) or _Habits(), _MOST_CLIENTS)


def _remember(recent: dict[K, V], key: K, value: V, most: int) -> V:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
    return value
