"""Sample conversations, and ways to compare what a template makes of them."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Any

from .....protocol.generation import Message, Tool, ToolCall
from ..markers import TAG

# Words that no template holds, and that no filter changes.
QUESTION, THOUGHT, ANSWER, RESULT, SYSTEM = "zqquestion", "zqthought", "zqanswer", "zqresult", "zqsystem"
FOLLOW_UP = "zqfollowup"
NAMES, IDS, VALUES = ("zqfirst", "zqsecond"), ("zqid0000a", "zqid0000b"), ("zqvala", "zqvalb")
KEYS = ("zqkeya", "zqkeyb", "zqkeyc", "zqkeyd", "zqkeye")
ARGUMENTS = {KEYS[0]: VALUES[0]}

USER = Message("user", QUESTION)
_LONGEST_HEADER = 64  # atoms

# Takes messages, tools, whether to add the generation prompt and whether to think. "" if the template fails.
Render = Callable[[Sequence[Message], Sequence[Tool], bool, bool], str]


def _call(index: int, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(IDS[index], NAMES[index], json.dumps(arguments))


def tools_for(arguments: dict[str, Any]) -> tuple[Tool, ...]:
    schema = _schema_of(arguments)
    return tuple(Tool(name, "A tool.", schema) for name in NAMES)


def _schema_of(value: Any) -> dict[str, Any]:
    kinds = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
    schema: dict[str, Any] = {"type": kinds.get(type(value), "string"), "description": "A value."}
    if isinstance(value, dict):
        schema |= {
            "properties": {key: _schema_of(item) for key, item in value.items()},
            "required": list(value),
        }
    return schema | {"items": _schema_of(value[0])} if isinstance(value, list) else schema


TOOLS = tools_for(ARGUMENTS)


class Samples:
    """`tokens` are the vocabulary's added tokens that may be markers. `ends` are known to end a turn."""

    def __init__(self, render: Render, source: str, tokens: Collection[str], ends: Collection[str]) -> None:
        self.render, self.source, self.tokens, self.ends = render, source, tokens, ends
        used = sorted((token for token in tokens if token in source or token in ends), key=len, reverse=True)
        marker = "|".join([*map(re.escape, used), TAG.pattern])
        self.answer = self.reply(Message("assistant", ANSWER))
        self.lead, self.trailer = before(self.answer, ANSWER), after(self.answer, ANSWER)
        # Most templates leave out even an empty thought in a turn before the last.
        self.earlier_answer = self.reply(Message("assistant", ANSWER), Message("user", FOLLOW_UP))
        self.earlier_lead = before(self.earlier_answer, ANSWER)
        called = Message("assistant", tool_calls=(_call(0, ARGUMENTS),))
        self.tool_loop = self.reply(called, Message("tool", RESULT, tool_call_id=IDS[0]), tools=TOOLS)
        self._compound = re.compile(_compound_pattern(self.answer, marker))
        self._atom = re.compile(rf"{self._compound.pattern}|{marker}|\w+|(?s:.)")
        self.header = self.align(self.prompt(), self.earlier_lead)[0]  # of the assistant's turn

    # Rendering. All but the first return what follows the question, or "" if the template fails.

    def whole_prompt(self, thinking: bool = True, tools: Sequence[Tool] = ()) -> str:
        return self.render([USER], tools, True, thinking)

    def prompt(self, thinking: bool = True, tools: Sequence[Tool] = ()) -> str:
        return after(self.whole_prompt(thinking, tools), QUESTION)

    def reply(self, *messages: Message, tools: Sequence[Tool] = ()) -> str:
        return after(self.render([USER, *messages], tools, False, True), QUESTION)

    def calls(self, *arguments: dict[str, Any], content: str = "", reasoning: str = "") -> str:
        calls = tuple(_call(index, each) for index, each in enumerate(arguments))
        return self.reply(Message("assistant", content, reasoning, calls), tools=tools_for(arguments[0]))

    # Comparing. Text is compared in atoms, so that no marker or word is cut in two.

    def atoms(self, text: str) -> list[str]:
        return self._atom.findall(text)

    def is_marker(self, atom: str) -> bool:
        return atom in self.tokens or bool(TAG.fullmatch(atom) or self._compound.fullmatch(atom))

    def markers(self, text: str) -> list[str]:
        return [atom for atom in self.atoms(text) if self.is_marker(atom)]

    def common_start(self, a: str, b: str) -> str:
        return "".join(_shared(self.atoms(a), self.atoms(b)))

    def common_end(self, a: str, b: str) -> str:
        return "".join(_shared(self.atoms(a)[::-1], self.atoms(b)[::-1])[::-1])

    def align(self, prompt: str, lead: str) -> tuple[str, str, str]:
        """The turn's header, which the prompt shares with the start of a reply, and the rest of each."""
        a, b = self.atoms(prompt)[-_LONGEST_HEADER:], self.atoms(lead)
        block = SequenceMatcher(None, a, b, autojunk=False).find_longest_match()
        if not "".join(a[block.a : block.a + block.size]).strip():
            return "", prompt, lead
        a_end, b_end = block.a + block.size, block.b + block.size
        return "".join(b[block.b : b_end]), "".join(a[a_end:]), "".join(b[b_end:])

    def bridge_in(self, text: str) -> str:
        """The assistant's header, if the text repeats it to start another message in the same turn."""
        atoms = self.atoms(self.header)
        starts = [at for at, atom in enumerate(atoms) if self.is_marker(atom)]
        bridge = "".join(atoms[starts[1] :]) if len(starts) > 1 else ""
        return bridge if bridge and bridge in text else ""


def _compound_pattern(text: str, marker: str) -> str:
    """Some families spell a tag with two markers and a name, as in `<|open|>think<|sep|>`.

    Such a pair is recognized by a name that follows two different markers, with the same marker after it.
    """
    spelt = set(re.findall(rf"({marker})(\w+)(?=({marker}))", text))
    pairs = {(a, end) for a, name, end in spelt for b, *rest in spelt if a != b and rest == [name, end]}
    return "|".join(rf"{re.escape(a)}\w[^<\n]*{re.escape(end)}" for a, end in sorted(pairs)) or "(?!)"


def _shared(a: list[str], b: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]


def after(text: str, word: str) -> str:
    return text.rpartition(word)[2] if word in text else ""


def before(text: str, word: str) -> str:
    return text.partition(word)[0] if word in text else ""


def between(text: str, first: str, second: str) -> str:
    return before(text.partition(first)[2], second)
