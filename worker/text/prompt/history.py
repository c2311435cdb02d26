"""Rearranges a conversation so that a template can hold it. Nothing is dropped.

A step changes a message only in view of those next to it, so a longer conversation keeps the prefix
of a shorter one.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from ....protocol.generation import Message
from .abilities import Abilities

RAW_OPEN, RAW_CLOSE = "<think>", "</think>"
# Follows results in a user's turn. Without a question, SmolLM2-135M repeated its call after four of five.
_AFTER_RESULTS = Message("user", "What does this mean for my request?")


def split_raw_reply(message: Message) -> Message:
    """Takes apart a reply that was sent to the client with its thought inside the content."""
    if message.role != "assistant" or not message.content.lstrip().startswith(RAW_OPEN):
        return message
    thought, _, content = message.content.lstrip().removeprefix(RAW_OPEN).partition(RAW_CLOSE)
    return replace(message, content=content.lstrip("\n"), reasoning=message.reasoning or thought.strip("\n"))


def fit(messages: Sequence[Message], abilities: Abilities, has_tools: bool) -> list[Message]:
    paired = list(_pair_results(messages, abilities))
    has_tool_role = abilities.calls or abilities.results
    if not has_tool_role:
        paired = list(_results_as_user_turns(paired))
    fitted = _place_system_messages(paired, abilities, has_tools)
    return fitted if abilities.repeated_roles else _alternate(fitted, has_tool_role)


def _results_as_user_turns(messages: list[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, key=lambda message: message.role):
        if role == "tool":
            yield _joined([*map(_as_user, run), _AFTER_RESULTS])
        else:
            yield from run


def _as_user(result: Message) -> Message:
    """Words introduce the result, since a small model copies tags into its answer."""
    tool = f"The tool {result.name}" if result.name else "A tool"
    return Message("user").with_parts([f"{tool} returned:\n", *result.parts()], "")


def _place_system_messages(messages: list[Message], abilities: Abilities, has_tools: bool) -> list[Message]:
    lead = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    head = messages[:lead]
    if head and (has_tools or not abilities.late_system):
        head = [_joined(head)]
    has_user = any(message.role == "user" for message in messages)
    if head and not (abilities.system and (has_user or abilities.system_alone)):
        head = [replace(_joined(head), role="user")]

    groups: list[list[Message]] = []
    for message in messages[lead:]:
        if message.role != "system" or abilities.late_system:
            groups.append([message])
        elif groups[-1][0].role == "assistant":
            groups.append([replace(message, role="user")])
        else:
            # A user turn of its own would make some templates drop the reasoning of a tool loop.
            groups[-1].append(message)
    return head + [_joined(group) for group in groups]


def _pair_results(messages: Sequence[Message], abilities: Abilities) -> Iterator[Message]:
    """Puts results in the order of their calls, since most templates match them by position."""
    # Several templates look for a user's message, and fail if there is none.
    holds_lone_result = abilities.result_without_call and any(message.role == "user" for message in messages)
    groups: list[list[Message]] = []  # a message, with the results and system messages that follow its calls
    for message in messages:
        if groups and groups[-1][0].tool_calls and message.role in ("tool", "system"):
            groups[-1].append(message)
        elif message.role == "tool" and abilities.calls and not holds_lone_result:
            groups.append([_as_user(message)])
        else:
            groups.append([message])
    for message, *others in groups:
        results = [other for other in others if other.role == "tool"]
        yield from _exchange(message, results, abilities.parallel_calls or not abilities.calls)
        # Nothing may come between a call and its results.
        yield from (other for other in others if other.role == "system")


def _exchange(message: Message, results: list[Message], parallel: bool) -> Iterator[Message]:
    calls = message.tool_calls
    places: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call.id].append(place)
    answers: list[list[Message]] = [[] for _ in calls]
    for position, result in enumerate(results):
        matching = places[result.tool_call_id]
        place = matching.popleft() if matching else min(position, len(calls) - 1)
        answers[place].append(
            replace(result, tool_call_id=calls[place].id, name=result.name or calls[place].name)
        )

    if parallel or not calls:
        yield message
    for place, call in enumerate(calls):
        if not parallel:
            yield replace(message if place == 0 else Message("assistant"), tool_calls=(call,))
        yield from answers[place]


def _alternate(messages: list[Message], has_tool_role: bool) -> list[Message]:
    """Makes user and assistant take turns, from the user on. A tool's messages are part of a turn."""
    turns: list[Message] = []
    due = "user"
    for role, run in groupby(messages, key=lambda message: message.role):
        if role in ("system", "tool"):
            turns += run
            continue
        message = _joined(list(run))
        if role != due:
            turns.append(Message("user" if due == "user" else "assistant"))
        turns.append(message)
        due = "assistant" if role == "user" or (message.tool_calls and has_tool_role) else "user"
    return turns


def _joined(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    parts = [part for message in messages if message.parts() for part in ("\n\n", *message.parts())]
    return replace(
        messages[0].with_parts(parts[1:], ""),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
    )
