"""Finds out what a template can hold by trying it. Many drop what they cannot, without a word."""

from ....protocol.generation import Message, Tool, ToolCall
from .entries import ShapedTemplate

_FIELD = {"type": "string", "description": "X"}
_TOOL = Tool("@t", "A tool.", {"type": "object", "properties": {"x": _FIELD}, "required": ["x"]})


class Abilities:
    """Each sample has words of the form `@a`, which must all come out, in order."""

    def __init__(self, template: ShapedTemplate, use_its_calls: bool) -> None:
        def holds(words: str, *messages: Message) -> bool:
            has_calls = any(message.tool_calls for message in messages)
            text = template.sample(messages, [_TOOL] * has_calls)  # some show calls only beside tools
            places = [text.find("@" + word) for word in words]
            return places[0] >= 0 and places == sorted(places)

        system, late = Message("system", "@s"), Message("system", "@l")
        user, answer, again = Message("user", "@u"), Message("assistant", "@a"), Message("user", "@v")
        calls = ToolCall("call00001", "@f", '{"x": "1"}'), ToolCall("call00002", "@g", '{"x": "2"}')
        result = Message("tool", "@r", tool_call_id=calls[0].id)
        other_result = Message("tool", "@q", tool_call_id=calls[1].id)
        self.system = holds("su", system, user)
        self.system_alone = holds("s", system)
        self.late_system = holds("sualv", system, user, answer, late, again) and holds("ul", user, late)
        self.repeated_roles = holds("uv", user, again)
        self.calls = use_its_calls and holds("ufr", user, Message("assistant", "", "", calls[:1]), result)
        self.results = use_its_calls and holds("ur", user, Message("assistant", "@a", "", calls[:1]), result)
        self.parallel_calls = holds("fgrq", user, Message("assistant", "", "", calls), result, other_result)
        self.text_before_call = holds("afr", user, Message("assistant", "@a", "@b", calls[:1]), result)
        self.result_without_call = holds("uar", user, answer, result)
