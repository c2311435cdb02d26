"""The description of a format, and the grammar and forced close that follow from it.

A reply is a thought, an answer and calls, each optional. Some formats make each a message of its own: the
thought's closing marker then ends any message, and a bridge starts the next.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from ..steering.lark import ANY_TEXT, Lark
from .calls import Calls, Schemas
from .json_calls import JsonEnvelope
from .markers import NAME, SLOT, TAG, leading_space, trailing_space


class Opening(Enum):
    """Where the prompt leaves off."""

    TURN = auto()  # the model may open a thought or answer
    THOUGHT = auto()
    CLOSE = auto()  # straight after the close of a thought
    AFTER_THOUGHT = auto()  # after a close and its newlines
    ANSWER = auto()


@dataclass(frozen=True)
class ThoughtMarkers:
    """Both markers come with the white space that the family writes around them."""

    open: str
    close: str
    empty: str = ""  # what stands between the markers when there is no thought


@dataclass(frozen=True)
class Wrapper:
    """Markers around an answer."""

    open: str = ""
    close: str = ""
    optional: bool = False


@dataclass(frozen=True)
class Format:
    thought: ThoughtMarkers | None = None
    answer: Wrapper = Wrapper()
    calls: Calls | None = None
    bridge: str = ""  # the header that starts the turn's next message, where a reply is several
    sign_off: str = ""  # fixed text before the token that ends the turn
    ends: tuple[str, ...] = ()  # tokens that end the turn
    starts: tuple[str, ...] = ()  # tokens that start another
    tools_in_system: str = ""  # if mlxd describes the tools in the system prompt, why the template cannot

    @property
    def texts(self) -> tuple[str, ...]:
        """All the fixed text of a reply."""
        return *self.message_texts, *(self.calls.texts if self.calls else ())

    @property
    def message_texts(self) -> tuple[str, ...]:
        thought = (self.thought.open, self.thought.close) if self.thought else ()
        return *thought, self.answer.open, self.answer.close, self.bridge, self.sign_off

    @property
    def tags(self) -> set[str]:
        return {tag for text in self.texts for tag in TAG.findall(text) if not SLOT.search(tag)}

    @property
    def message_end(self) -> str:
        return self.thought.close.strip() if self.thought and self.bridge else ""

    @property
    def may_name_recipient(self) -> bool:
        """Whether a tool's name may stand before a call's opener, as in Inkling 2. No answer starts there."""
        return bool(self.bridge and self.answer.open and self.calls and not self.calls.bare)

    @cached_property
    def json_slips(self) -> dict[str, Calls]:
        """Any model may slip and write JSON between its own markers. Maps the start of each form to it."""
        calls = self.calls
        if calls is None or calls.bare or not calls.last_tag:
            return {}
        opener, layout = calls.opener, JsonEnvelope()
        one = Calls(layout, head=opener, tail=calls.last_tag, opener=opener)
        listed = Calls(layout, open=opener + "[", separator=", ", close="]" + calls.last_tag, opener=opener)
        own = "".join((calls.open + calls.head).split()) + "{" * bool(calls.layout.starts)
        ways = {opener + "{": one, opener + "[{": listed}
        return {start: way for start, way in ways.items() if not own.startswith(start)}

    def describe(self) -> dict[str, str]:
        """What was found, for people."""
        found = {}
        if self.thought:
            found["thought"] = f"{self.thought.open}…{self.thought.close}{self.bridge}"
        if self.answer.open:
            found["answer"] = f"{self.answer.open}…{self.answer.close}"
        if self.calls:
            found["layout"] = self.calls.layout.name
            found["call"] = self.calls.write([("NAME", {"KEY": "VALUE"})])
        if self.tools_in_system:
            found["tools_in_system"] = self.tools_in_system
        return found

    # The prompt

    def opening(self, prompt: str) -> Opening:
        tail = prompt[-256:]
        end = tail.rstrip()
        if self.answer.open.strip() and end.endswith(self.answer.open.strip()):
            return Opening.ANSWER
        if not self.thought:
            return Opening.TURN
        opener, close = self.thought.open.strip(), self.thought.close.strip()
        if self.bridge and end.endswith(close + self.bridge.strip()):
            # With a bridge every prompt ends so. Thinking is over only if an empty thought precedes it.
            emptied = end.removesuffix(close + self.bridge.strip()).rstrip().endswith(opener)
            return Opening.AFTER_THOUGHT if emptied else Opening.TURN
        if end.endswith(close):
            return Opening.CLOSE if tail == end else Opening.AFTER_THOUGHT
        return Opening.THOUGHT if end.endswith(opener) else Opening.TURN

    def remark(self, text: str) -> str:
        """Text before a call, as the model writes it."""
        assert self.calls
        wrapper = Wrapper() if self.answer.optional else self.answer
        end = self.message_end + self.bridge if self.bridge else wrapper.close.strip()
        return wrapper.open + text + end + self.calls.lead

    # Steering

    def may_think(self, opening: Opening) -> bool:
        return self.thought is not None and opening in (Opening.TURN, Opening.THOUGHT)

    def closers(self, tools: Collection[str], has_grammar: bool) -> list[str]:
        """The ways to end a thought, from its closing marker on. The model picks among them."""
        assert self.thought
        if has_grammar:
            return [self.thought.close.strip()]
        close = self.thought.close.lstrip() + self.bridge
        if not (self.bridge and self.answer.open):
            return [close]
        # The next message could be another thought, so its header is forced too.
        return [close + start for start in (self.answer.open, *self._call_starts(tools))]

    def _call_starts(self, tools: Collection[str]) -> list[str]:
        if not (self.calls and tools):
            return []
        before, slot, _ = (self.calls.open + self.calls.head).partition(NAME)
        return [before + name for name in tools] if slot and self.calls.bare else [self.calls.opener]

    def thought_rule(self, lark: Lark, opening: Opening) -> str:
        """The grammar of what comes before the answer."""
        if not (self.thought and self.may_think(opening)):
            return ""
        mentions = self.calls.texts if self.calls and not self.bridge else ()
        rest = f"{lark.text_through(self.thought.close.strip(), mentions=mentions)} {lark.loose(self.bridge)}"
        return (
            rest if opening is Opening.THOUGHT else f"({lark.after_space(self.thought.open.strip())} {rest})?"
        )

    def answer_rule(self, lark: Lark, opening: Opening, value: str) -> str:
        opener = self.answer.open
        if opening is Opening.ANSWER or not opener:
            return value
        rule = f"{lark.after_space(opener.strip())} {lark.literal(trailing_space(opener))}"
        return f"({rule}){'?' if self.answer.optional else ''} {value}"

    def calls_rules(
        self, lark: Lark, opening: Opening, tools: Schemas, parallel: bool, optional: bool
    ) -> list[str]:
        """One or more calls. If they are optional, any text may come before them or in their place.

        Each rule is an alternative that needs a grammar of its own.
        """
        assert self.calls
        calls, opener = self.calls.rule(lark, tools, parallel), self.calls.opener
        start = f"({lark.after_space(opener)})?" if opener and self.calls.bare else lark.after_space(opener)
        if self.may_name_recipient:
            start = f"{lark.any_name(tools)}? {start}"
        if not optional:
            # Some families write an empty answer before their calls, and a prompt may have opened it.
            close = self.answer.close.strip() if lark.has_token(self.answer.close) and not self.bridge else ""
            empty = f"({self.answer_rule(lark, opening, lark.literal(close))})" if close else ""
            return [f"{empty}{'?' * bool(close and opening is not Opening.ANSWER)} {start} {calls}"]
        if self.answer.open and not self.answer.optional:
            close = self.message_end or self.answer.close.strip()
            if not lark.has_token(close):
                inner_calls = [lark.containing(opener or self.calls.separator + name) for name in tools]
                return [
                    self.answer_rule(lark, opening, lark.text(ANY_TEXT, inner_calls) + "?"),
                    f"{start} {calls}",
                ]
            answer, close = self.answer_rule(lark, opening, lark.text(ANY_TEXT) + "?"), lark.literal(close)
            after = f"({close} {lark.literal(self.sign_off)})?"
            return [f"({answer} {after} | ({answer} {close} {lark.loose(self.bridge)})? {start} {calls})"]
        # Text that starts like a thought is read as one.
        excluded = [lark.starting_with(self.thought.open.strip())] if self.thought else []
        if self.calls.bare:
            excluded += [self._unmarked_call(lark, text, tools) for text in self.calls.unmarked_starts]
            return [lark.text(ANY_TEXT, excluded) + "?", f"{start} {calls}"]
        text = lark.text(ANY_TEXT, [*excluded, lark.containing(opener)])
        return [f"({text}? | {lark.text_through(opener, excluded)} {calls})"]

    def _unmarked_call(self, lark: Lark, start: str, tools: Schemas) -> str:
        """A terminal for text that would be read as a call, so that the grammar does not let it pass."""
        assert self.calls
        names, layout = lark.any_name(tools), self.calls.layout
        name_follows = isinstance(layout, JsonEnvelope) and start.endswith(f'"{layout.name_key}"')
        text = start + f': "{NAME}"' if name_follows else start
        spaced = re.sub(r"[{\[:]", r" \g<0> ", text)  # where JSON may have a gap
        units = (
            names if part == NAME else r"/\s*/" if part.isspace() else lark.quote(part) for part in spaced
        )
        return rf"/\s*/ {' '.join(units)} {ANY_TEXT}"

    def close_spacing(self, written: str) -> str:
        """The white space that must follow a thought's text before its closing marker."""
        assert self.thought
        wanted = leading_space(self.thought.close) if written.strip() else self.thought.empty
        have = trailing_space(written)
        return next(wanted[size:] for size in range(len(wanted), -1, -1) if have.endswith(wanted[:size]))
