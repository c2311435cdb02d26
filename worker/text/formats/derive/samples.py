"""Sample conversations, and ways to compare what a template makes of them."""

import json
import re
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any, Protocol

from .....protocol.generation import Message, Tool, ToolCall
from ..markers import TAG

# Words that no template holds, and that no filter changes.
QUESTION, THOUGHT, ANSWER, RESULT, SYSTEM = "zqquestion", "zqthought", "zqanswer", "zqresult", "zqsystem"
FOLLOW_UP = "zqfollowup"
NAMES, KEYS, VALUES = (
    ("zqfirst", "zqsecond"),
    ("zqkeya", "zqkeyb", "zqkeyc", "zqkeyd", "zqkeye"),
    ("zqvala", "zqvalb"),
)
IDS = ("zqid0000a", "zqid0000b")

USER = Message("user", QUESTION)
_LONGEST_HEADER = 64  # atoms


class Render(Protocol):
    def __call__(
        self, messages: Sequence[Message], tools: Sequence[Tool], prompt: bool, thinking: bool
    ) -> str | None:
        """None if the template fails. `prompt` asks for the generation prompt."""
        ...


def call(index: int, arguments: dict[str, Any]) -> ToolCall:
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


TOOLS = tools_for({KEYS[0]: VALUES[0]})


class Samples:
    """`tokens` are the vocabulary's added tokens that may be markers. `ends` are known to end a turn."""

    def __init__(self, render: Render, source: str, tokens: Collection[str], ends: Collection[str]) -> None:
        self.render, self.source, self.tokens, self.ends = render, source, tokens, ends
        used = sorted((token for token in tokens if token in source or token in ends), key=len, reverse=True)
        marker = "|".join([*map(re.escape, used), TAG.pattern])
        self._compound = re.compile(_compound_pattern(self.answer, marker))
        self._atom = re.compile(rf"{self._compound.pattern}|{marker}|\w+|(?s:.)")

    # Rendering. Each returns what follows the question, or "" if the template fails.

    def prompt(self, thinking: bool = True, tools: Sequence[Tool] = ()) -> str:
        return after(self.render([USER], tools, True, thinking) or "", QUESTION)

    def reply(self, *messages: Message, tools: Sequence[Tool] = (), thinking: bool = True) -> str:
        return after(self.render([USER, *messages], tools, False, thinking) or "", QUESTION)

    @cached_property
    def answer(self) -> str:
        return self.reply(Message("assistant", ANSWER))

    @cached_property
    def earlier_answer(self) -> str:
        """Most templates leave out even an empty thought in a turn before the last."""
        return self.reply(Message("assistant", ANSWER), Message("user", FOLLOW_UP))

    def calls(self, *arguments: dict[str, Any], content: str = "", reasoning: str = "") -> str:
        calls = tuple(call(index, each) for index, each in enumerate(arguments))
        return self.reply(Message("assistant", content, reasoning, calls), tools=tools_for(arguments[0]))

    @property
    def shows_tools(self) -> bool:
        return NAMES[0] in (self.render([USER], TOOLS, True, True) or "")

    @cached_property
    def shows_calls(self) -> bool:
        return VALUES[0] in self.calls({KEYS[0]: VALUES[0]})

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
        header, _, _ = self.align(self.prompt(), before(self.earlier_answer, ANSWER))
        atoms = self.atoms(header)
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
    size = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    return a[:size]


def after(text: str, word: str) -> str:
    return text.rpartition(word)[2] if word in text else ""


def before(text: str, word: str) -> str:
    return text.partition(word)[0] if word in text else ""


def between(text: str, first: str, second: str) -> str:
    return before(text.partition(first)[2], second)
