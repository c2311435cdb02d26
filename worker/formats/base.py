"""A format's declaration. As it stands, it reads the usual layout: a thought in tags, text, then calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...protocol.events import Channel
from ..output.cursor import SPACE, Ended, Reading
from ..output.router import Opening, Passage, Router
from ..steering.lark import ANY_TEXT, Lark
from .calls import CallSyntax, Schemas
from .thought_calls import ThoughtCalls


@dataclass(frozen=True)
class ThoughtTags:
    open: str
    close: str
    label: str = ""  # a word that follows the opening tag
    newline: str = "\n"  # what the format writes around its tags

    @property
    def opener(self) -> str:
        return self.open + self.label + self.newline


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

    def closers(self, may_call: bool, has_grammar: bool) -> list[tuple[str, ...]]:
        """The ways to force a thought shut, each as markers and text. The model picks among them."""
        return [(self.thought.close,)] if self.thought else []

    def reopeners(self) -> tuple[str, ...]:
        """The tokens to forbid after a forced close."""
        return (self.thought.open,) if self.thought else ()

    def thought_rule(self, lark: Lark, opening: Opening) -> str:
        """The grammar of what comes before the answer."""
        tags = self.thought
        if not tags or opening not in (Opening.TURN, Opening.THOUGHT):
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
                r'/\s*\{\s*"(name"\s*:\s*"(' + lark.any_name(tools) + ')"|parameters"|type")(?s:.*)/'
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
        cursor, expected, tags = router.cursor, router.expectation, self.thought
        newline = tags.newline if tags else ""
        closed = expected.opening in (Opening.CLOSE, Opening.AFTER_THOUGHT)
        leading, space = newline if expected.opening is Opening.CLOSE else "", ""
        thinking = expected.opening is Opening.THOUGHT
        while tags and expected.opening is not Opening.ANSWER:
            if thinking:
                yield from self._read_thought(router)
                closed, leading = True, newline
            space = yield from cursor.skip()
            thinking = yield from self._accept_opening(router)
            if not thinking and not (closed and (yield from cursor.accept(tags.close))):
                break
        yield from self._read_answer(
            router, expected.padding if expected.constrained else leading, space, closed
        )

    def _accept_opening(self, router: Router) -> Reading[bool]:
        assert self.thought
        if not (yield from router.cursor.accept(self.thought.open)):
            return False
        yield from self._skip_label(router)
        return True

    def _skip_label(self, router: Router) -> Reading[None]:
        assert self.thought
        router.phase = None
        if self.thought.label and (yield from router.cursor.accept(self.thought.label)):
            yield from router.cursor.accept(self.thought.newline)

    def _read_thought(self, router: Router) -> Reading[None]:
        assert self.thought
        cursor, tags = router.cursor, self.thought
        router.phase = Channel.REASONING
        yield from cursor.accept(tags.open)  # some models write it although the prompt did
        text = Passage(router.reasoning, tags.newline, hold_newlines=bool(tags.newline))
        calls = ThoughtCalls(router, self.calls, text) if self.calls and router.expectation.tools else None
        try:
            yield from cursor.until(
                (tags.close,), calls.write if calls else text.write, keep_symbols=bool(calls)
            )
        except Ended:
            if not (calls and calls.end(unclosed=not cursor.cut_off)):
                text.flush()
            raise
        if calls:
            calls.end(unclosed=False)
        router.phase = None

    def _read_answer(self, router: Router, leading: str, space: str, closed: bool) -> Reading[None]:
        cursor, expected, tags = router.cursor, router.expectation, self.thought
        syntax = self.calls if expected.tools else None
        text = Passage(router.content, leading, hold_newlines=bool(syntax and "\n" in syntax.padding))
        try:
            if syntax and (syntax.bare or expected.constrained) and expected.opening is not Opening.ANSWER:
                space += yield from cursor.skip()
                if (yield from self._read_first_calls(router, syntax, lambda raw: text.write(space + raw))):
                    text = Passage(router.content)
                space = ""
            text.write(space)
            while True:
                router.phase = Channel.CONTENT
                marker = yield from cursor.until(self._answer_markers(router, closed), text.write)
                if tags and marker == tags.open:
                    yield from self._skip_label(router)
                    yield from self._read_thought(router)
                    closed = True
                elif syntax and marker == syntax.opener:
                    parser = syntax.read(cursor, expected.tools, router)
                    if (yield from router.call(parser, marker, text.write)):
                        text = Passage(router.content, "\n", hold_newlines=True)
                        router.phase = None
                        space = yield from cursor.skip()
                        if cursor.unread and not (yield from cursor.sees(marker)):
                            text.write(space)
        except Ended:
            if router.phase is not Channel.CALL_ARGUMENTS:
                text.flush()
            raise

    def _read_first_calls(
        self, router: Router, syntax: CallSyntax, sink: Callable[[str], None]
    ) -> Reading[bool]:
        """Reads calls where they can only take the place of the answer. Returns whether there was one."""
        cursor = router.cursor
        while True:
            opener = syntax.opener if (yield from cursor.accept(syntax.opener)) else ""
            if not opener and not (syntax.bare and cursor.unread.startswith("{")):
                if not router.whole_calls:
                    sink("")
                break
            if not (
                yield from router.call(syntax.read(cursor, router.expectation.tools, router), opener, sink)
            ):
                break
            router.phase = None
            yield from cursor.skip(SPACE + ";")
        return router.whole_calls > 0

    def _answer_markers(self, router: Router, closed: bool) -> tuple[str, ...]:
        """The markers that count inside an answer. Any other is text, as when the model quotes one."""
        if router.expectation.constrained:
            return ()
        markers, found = router.cursor.markers, []
        if self.calls and router.expectation.tools and not self.calls.bare:
            found.append(self.calls.opener)
        if tags := self.thought:
            if router.close_was_forced or tags.open in markers.special:
                found += tags.open, tags.close
            elif closed and tags.close in markers.symbols:
                found.append(tags.close)  # a stray second close is dropped
        return tuple(found)
