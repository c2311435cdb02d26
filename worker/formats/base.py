"""A format's declaration. Its methods suit the usual layout: a thought in tags, text, then calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..output.cursor import Reading
from ..output.router import Opening, Router
from ..steering.lark import ANY_TEXT, Lark
from .calls import CallSyntax, Schemas
from .reader import TaggedReader, ThoughtTags


@dataclass(frozen=True)
class Format:
    name: str
    thought: ThoughtTags | None = None
    calls: CallSyntax | None = None
    ends: tuple[str, ...] = ()  # beyond the usual turn-ending tokens
    call_anchor: str = ""  # what the template writes at the start of each call, and nowhere else

    @property
    def markers(self) -> tuple[str, ...]:
        tags = (self.thought.open, self.thought.close) if self.thought else ()
        return tags + (self.calls.markers if self.calls else ())

    # The prompt

    def adapt_message(self, message: dict[str, Any]) -> dict[str, Any]:
        return message

    def adapt_tool(self, function: dict[str, Any]) -> dict[str, Any]:
        return function

    def request_to_think(self, render: Callable[[list[dict[str, Any]]], str]) -> str:
        """What a system prompt must say for the model to think, where the template has no switch."""
        return ""

    def remark(self, text: str) -> str:
        """Text before a call, as the model writes it."""
        return text

    def insert_remarks(self, prompt: str, remarks: list[list[str]]) -> str:
        """Puts text before the calls of the prompt. `remarks` has a list per message and an item per call."""
        head, *calls = prompt.split(self.call_anchor)
        per_message = len(calls) == len(remarks)
        texts = [text for message in remarks for text in (message[:1] if per_message else message)]
        texts = [""] * (len(calls) - len(texts)) + texts
        parts = zip(texts, calls, strict=False)
        return head + "".join((text and self.remark(text)) + self.call_anchor + call for text, call in parts)

    def opening(self, prompt: str) -> Opening:
        if self.thought:
            tail = prompt[-64:]
            if tail.rstrip().endswith(self.thought.opener.rstrip()):
                return Opening.THOUGHT
            if tail.rstrip().endswith(self.thought.close):
                return Opening.CLOSE if tail == tail.rstrip() else Opening.AFTER_THOUGHT
        return Opening.TURN

    # Steering

    def may_think(self, opening: Opening) -> bool:
        return self.thought is not None and opening in (Opening.TURN, Opening.THOUGHT)

    def closers(self, may_call: bool, has_grammar: bool) -> list[tuple[str, ...]]:
        """The ways to force a thought shut, each as markers and text. The model picks among them."""
        return [(self.thought.close,)] if self.thought else []

    def reopeners(self) -> tuple[str, ...]:
        """The tokens to forbid after a forced close."""
        return (self.thought.open,) if self.thought else ()

    def thought_rule(self, lark: Lark, opening: Opening) -> str:
        """The grammar of what comes before the answer."""
        tags = self.thought
        if not (tags and self.may_think(opening)):
            return ""
        rest = lark.text_through(tags.close, mentions=self.calls.markers if self.calls else ())
        return rest if opening is Opening.THOUGHT else f'("\\n"? {lark.literal(tags.open)} {rest})?'

    def answer_rule(self, lark: Lark, opening: Opening, value: str) -> str:
        return value

    def calls_rule(self, lark: Lark, opening: Opening, tools: Schemas, parallel: bool, optional: bool) -> str:
        """One or more calls. If they are optional, any text may come before them or in their place."""
        assert self.calls
        syntax = self.calls
        body = lark.choice(syntax.rule(lark, name, schema) for name, schema in tools.items())
        opener = lark.literal(syntax.opener)
        # Text that starts like a thought is read as one.
        excluded = [lark.starting_with(self.thought.open)] if self.thought else []
        if syntax.bare:
            call = f"{lark.space()} {opener}? {body}"
            excluded.append(
                r'/\s*\{\s*"(name"\s*:\s*"('
                + lark.any_name(tools)
                + ')"|(parameters|arguments|type)")(?s:.*)/'
            )
            return f"({lark.text(ANY_TEXT, excluded)}? | {call})" if optional else call
        calls = f"{body} ({lark.space()} {opener} {body})*" if parallel else body
        if not optional:
            return f"{lark.space()} {opener} {calls}"
        text = lark.text(ANY_TEXT, [*excluded, lark.containing(syntax.opener)])
        return f"({text}? | {lark.text_through(syntax.opener, excluded)} {calls})"

    # The reply

    def read(self, router: Router) -> Reading[None]:
        """Parses a whole reply. Like every parser, it yields for each token and raises `Ended` at the end."""
        return TaggedReader(router, self.thought, self.calls).read()
