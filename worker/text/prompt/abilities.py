"""Finds out what a template can hold by trying it. Many drop what they cannot, without a word."""

from collections.abc import Callable
from dataclasses import dataclass

from ....protocol.generation import Message, Tool, ToolCall

Render = Callable[[list[Message], tuple[Tool, ...]], str | None]  # None if the template fails


@dataclass(frozen=True)
class Supported:
    system: bool
    system_alone: bool
    late_system: bool
    repeated_roles: bool
    calls: bool
    results: bool
    parallel_calls: bool
    text_before_call: bool
    result_without_call: bool


def probe(render: Render) -> Supported:
    """Each sample has words of the form `@a`, which must all come out, in order."""

    def holds(words: str, *messages: Message, tools: tuple[Tool, ...] = ()) -> bool:
        text = render(list(messages), tools) or ""
        places = [text.find("@" + word) for word in words]
        return places[0] >= 0 and places == sorted(places)

    system, late = Message("system", "@s"), Message("system", "@l")
    user, answer, again = Message("user", "@u"), Message("assistant", "@a"), Message("user", "@v")
    first, second = ToolCall("call00001", "@f", '{"x": "1"}'), ToolCall("call00002", "@g", '{"x": "2"}')
    result = Message("tool", "@r", tool_call_id=first.id)
    other_result = Message("tool", "@q", tool_call_id=second.id)
    properties = {"x": {"type": "string", "description": "X"}}
    tool = Tool("@t", "A tool.", {"type": "object", "properties": properties, "required": ["x"]})
    offered = (tool,)  # some templates render calls only beside tools
    return Supported(
        system=holds("su", system, user),
        system_alone=holds("s", system),
        late_system=holds("sualv", system, user, answer, late, again) and holds("ul", user, late),
        repeated_roles=holds("uv", user, again),
        calls=holds("ufr", user, Message("assistant", tool_calls=(first,)), result, tools=offered),
        results=holds("ur", user, Message("assistant", "@a", tool_calls=(first,)), result, tools=offered),
        parallel_calls=holds(
            "fgrq",
            user,
            Message("assistant", tool_calls=(first, second)),
            result,
            other_result,
            tools=offered,
        ),
        text_before_call=holds(
            "afr", user, Message("assistant", "@a", "@b", (first,)), result, tools=offered
        ),
        result_without_call=holds("uar", user, answer, result),
    )
