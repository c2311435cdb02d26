"""gpt-oss. A reply is a series of messages, each with a header that names its channel and recipient."""

import json
from typing import Any

from ...protocol.events import Channel
from ..output.cursor import Cursor, Ended, Malformed, Reading
from ..output.router import Opening, Passage, Router
from ..steering.lark import ANY_TEXT, Lark
from .base import Format
from .calls import CallSink, CallSyntax, Schemas, tool_name
from .json_calls import read_arguments
from .plain_schema import plain_schema
from .reader import ThoughtTags

START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
_NEXT_MESSAGE = (END, START, "assistant")


class HarmonyCalls(CallSyntax):
    """The opener is the `to=` in a header, which may come before the channel or after it."""

    opener = "to="
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        recipient, found = yield from cursor.word(" ", CHANNEL, CONSTRAIN, MESSAGE)
        if found != MESSAGE:
            yield from cursor.word(MESSAGE)
        if not recipient.startswith("functions.") and recipient not in tools:
            raise Malformed  # one of the tools that the model was trained with
        sink.open_call(tool_name(recipient.removeprefix("functions.")))
        yield from read_arguments(cursor, sink.arguments)
        sink.end_call()

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        kind = f'(" "? {lark.literal(CONSTRAIN)} "json" | " json")?'
        return f"{lark.quote('functions.' + name)} {kind} {lark.literal(MESSAGE)} {lark.arguments(schema)}"


class HarmonyFormat(Format):
    @property
    def markers(self) -> tuple[str, ...]:
        return HarmonyCalls.markers

    def adapt_tool(self, function: dict[str, Any]) -> dict[str, Any]:
        parameters = _with_text_defaults(plain_schema(function["parameters"]))
        return {"description": "", **function, "parameters": parameters}

    def remark(self, text: str) -> str:
        return f"{START}assistant{CHANNEL}commentary{MESSAGE}{text}{END}"

    def closers(self, may_call: bool, has_grammar: bool) -> list[tuple[str, ...]]:
        if has_grammar:
            return [(END,)]
        answer, call = (*_NEXT_MESSAGE, CHANNEL, "final", MESSAGE), (*_NEXT_MESSAGE, CHANNEL, "commentary")
        return [answer, call] if may_call else [answer]

    def reopeners(self) -> tuple[str, ...]:
        return ()  # no token is a thought's own; a new thought is closed before its first token

    def thought_rule(self, lark: Lark, opening: Opening) -> str:
        if opening is Opening.ANSWER:
            return ""
        rest = f"{lark.text_through(END)} {lark.literal(START, 'assistant')}"
        return (
            rest if opening is Opening.THOUGHT else f"({lark.literal(CHANNEL, 'analysis', MESSAGE)} {rest})?"
        )

    def answer_rule(self, lark: Lark, opening: Opening, value: str) -> str:
        if opening is Opening.ANSWER:
            return value
        kind = f'(" "? {lark.literal(CONSTRAIN)} "json")?'
        return f"{lark.literal(CHANNEL, 'final')} {kind} {lark.literal(MESSAGE)} {value}"

    def calls_rule(self, lark: Lark, opening: Opening, tools: Schemas, parallel: bool, optional: bool) -> str:
        syntax, text = HarmonyCalls(), lark.text(ANY_TEXT) + "?"
        after_channel = lark.choice(syntax.rule(lark, name, schema) for name, schema in tools.items())
        before_channel = lark.choice(
            f'{lark.literal(" to=functions." + name, CHANNEL, "commentary")} " json"? '
            f"{lark.literal(MESSAGE)} {lark.arguments(schema)}"
            for name, schema in tools.items()
        )
        call = f'({lark.literal(CHANNEL, "commentary")} " to=" {after_channel} | {before_channel})'
        if not optional:
            return call
        if opening is Opening.ANSWER:
            return text
        remark = f"{lark.literal(CHANNEL, 'commentary', MESSAGE)} {text} {lark.literal(*_NEXT_MESSAGE)}"
        return f"({remark})? ({call} | {self.answer_rule(lark, opening, text)})"

    def read(self, router: Router) -> Reading[None]:
        cursor, expected = router.cursor, router.expectation
        phase = {Opening.THOUGHT: Channel.REASONING, Opening.ANSWER: Channel.CONTENT}.get(expected.opening)
        while True:
            router.phase = (yield from self._read_header(router)) if phase is None else phase
            phase = None
            if router.phase is Channel.REASONING:
                sink = router.reasoning
            else:
                sink = Passage(router.content, expected.padding).write
            found = yield from cursor.until((END, START, CHANNEL), sink)
            router.phase = None
            if found == CHANNEL:
                cursor.put_back(CHANNEL)
            else:
                yield from cursor.accept(START)
                yield from cursor.accept("assistant")

    def _read_header(self, router: Router) -> Reading[Channel]:
        """Returns the channel of the text that follows. A call is read here, with its arguments."""
        cursor, tools = router.cursor, router.expectation.tools
        cursor.record()
        try:
            space = yield from cursor.skip(" ")
            if not ((yield from cursor.sees(CHANNEL)) or (yield from cursor.sees(MESSAGE))) and not (
                space and (yield from cursor.sees("to="))
            ):
                raise Malformed
            header, found = yield from cursor.word(MESSAGE, "to=") if tools else cursor.word(MESSAGE)
        except (Malformed, Ended):
            text = cursor.recorded()
            if not cursor.cut_off:
                router.content(text.replace(CHANNEL, ""))
            return Channel.CONTENT
        cursor.recorded()
        if found == MESSAGE:
            return Channel.REASONING if CHANNEL + "analysis" in header else Channel.CONTENT
        if (yield from router.call(HarmonyCalls().read(cursor, tools, router), found, router.content)):
            yield from cursor.skip()
        return Channel.CONTENT


def _with_text_defaults(schema: Any) -> Any:
    """The template adds the default of an `enum` or `oneOf` parameter to a string, and fails on a number."""
    if "properties" not in schema:
        return schema
    properties = dict(schema["properties"])
    for key, spec in properties.items():
        if (
            isinstance(spec, dict)
            and spec.keys() & {"enum", "oneOf"}
            and not isinstance(spec.get("default", ""), str)
        ):
            properties[key] = {**spec, "default": json.dumps(spec["default"])}
    return {**schema, "properties": properties}


HARMONY = HarmonyFormat(
    "harmony",
    ThoughtTags(f"{CHANNEL}analysis{MESSAGE}", END, newline=""),
    HarmonyCalls(),
    ends=("<|return|>", "<|call|>"),
    call_anchor=f"{START}assistant to=",
)
