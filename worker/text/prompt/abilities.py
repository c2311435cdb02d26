"""Finds by trial which shapes a template takes, and what it can hold. Many drop the rest in silence."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ....protocol.generation import Image, Message, Tool, ToolCall
from .entries import ImageMarkup, ShapedTemplate, usual_switches
from .template import Template

_OBJECT = {"type": "object", "properties": {"zqfield": {"type": "string", "description": "A field."}}}
_TOOLS = (Tool("zqtool", "A tool.", _OBJECT | {"required": []}),)


class Abilities:
    """Each sample has words of the form `@a`, which must all come out, in order."""

    def __init__(self, template: ShapedTemplate, use_its_calls: bool) -> None:
        def holds(words: str, *messages: Message) -> bool:
            has_calls = any(message.tool_calls for message in messages)
            text = template.sample(messages, _TOOLS * has_calls)  # some show calls only beside tools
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


def find_shapes(template: Template, vision: ImageMarkup | None = None) -> ShapedTemplate:
    """Changes one thing at a time, and keeps the first shape in which the template shows a sample."""
    shapes = ShapedTemplate(template)
    user = Message("user", "zquser")

    def render(shapes: ShapedTemplate, messages: Sequence[Message], tools: Sequence[Tool] = _TOOLS) -> str:
        return shapes.sample(messages, tools, usual_switches(True), prompt=False)

    def settle(works: Callable[[ShapedTemplate], object], *changes: dict[str, Any]) -> None:
        nonlocal shapes
        shapes = next(filter(works, (replace(shapes, **change) for change in ({}, *changes))), shapes)

    def loop(call_id: str = "zqid0000a", reasoning: str = "") -> list[Message]:
        called = Message("assistant", "", reasoning, (ToolCall(call_id, "zqcalled", '{"zqkey": "zqvalue"}'),))
        return [user, called, Message("tool", "zqresult", tool_call_id=call_id)]

    def shows_call(shapes: ShapedTemplate) -> bool:
        text = render(shapes, loop())
        return "zqvalue" in text and "{'zqkey'" not in text

    def shows_thought(shapes: ShapedTemplate) -> bool:
        """As text, and not inside the `repr` of a list of parts."""
        samples = [user, Message("assistant", "Yes.", "zqthought")], loop(reasoning="zqthought")
        texts = (render(shapes, messages) for messages in samples)
        return any("zqthought" in text and not re.search("[\"']zqthought", text) for text in texts)

    def names_call(shapes: ShapedTemplate) -> bool:
        """Kimi's id holds the tool's name. A result must quote that id, and not the client's."""
        text = render(shapes, loop("call_zq_long_id"))
        return "zqcalled" in text and (shapes.ids == "named" or "functions.zqcalled:0" not in text)

    settle(lambda shapes: render(shapes, [user], ()), {"no_tools": ()})
    settle(lambda shapes: "zquser" in render(shapes, [user], ()), {"text_as_part": True})
    settle(lambda shapes: render(shapes, [user, Message("assistant"), user]), {"empty_as_part": True})
    as_text, no_content = {"arguments": "text"}, {"content_beside_calls": None}
    settle(shows_call, as_text, no_content, as_text | no_content)
    settle(names_call, {"ids": "short"}, {"ids": "named"})
    others = ({"reasoning_fields": (name,)} for name in ("reasoning", "thought", "tool_plan"))
    settle(shows_thought, *others, {"reasoning_as_part": True})
    plain = {"plain_schemas": True}
    odd = (Tool("zqbare"), Tool("zqtool", "", {"properties": {"x": {"type": ["string", "null"]}}}))
    settle(lambda shapes: render(shapes, [user], odd), plain, plain | {"null_type": False})
    nested = {"type": "object", "properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": _OBJECT}}
    settle(lambda shapes: "zqfield" in render(shapes, [user], [Tool("zqtool", "", nested)]), plain)
    if not vision:
        return shapes

    def shows_image(*earlier: Message, last: Message) -> bool:
        last = last.with_parts(["zqbefore", Image(""), "zqafter"])
        text = render(replace(shapes, image_roles=(last.role,)), [*earlier, last], ())
        return all(text.count(part) == 1 for part in ("zqbefore", vision.placeholder, "zqafter"))

    roles = [last.role for *earlier, last in ([user], loop()) if shows_image(*earlier, last=last)]
    return replace(shapes, image_roles=tuple(roles), image_text=vision.frame.format(vision.placeholder))
