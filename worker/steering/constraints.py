"""The grammar of a whole reply: a free thought, then the constrained answer or calls."""

import json
import re
from typing import Any

import msgspec
from llguidance import grammar_from, regex_to_lark

from ...protocol.errors import RequestError
from ...protocol.generation import Chat, Constraint
from ..formats import Format
from ..output.cursor import SPACE
from ..output.router import Opening
from .grammar import Compiler
from .lark import Lark
from .schema import enforceable

MAX_SOURCE = 256 << 10

_LARK_TEXT = re.compile(r'"(?:\\.|[^"\\\n])*"|//.*|#.*|/(?:\\.|[^/\\\n])+/')


def allows_parallel_calls(chat: Chat) -> bool:
    return chat.parallel_tool_calls and chat.required_tool is None


class ReplyGrammars:
    """Writes the alternatives of one request's grammar."""

    def __init__(self, format: Format, marker_tokens: dict[str, int], opening: Opening) -> None:
        self._format, self._marker_tokens, self._opening = format, marker_tokens, opening

    def answer(self, constraint: Constraint, compiler: Compiler) -> tuple[str, str]:
        """Also returns the white space that may come before the value without being part of it."""
        if len(constraint.source) > MAX_SOURCE:
            raise RequestError(f"the schema or grammar is too large: the limit is {MAX_SOURCE} characters")
        lark = Lark(self._marker_tokens)
        if constraint.kind == "json_schema":
            value, inner, padding = lark.json(enforceable(_parse(constraint.source, Any))), [], SPACE
        else:
            source = _as_lark(constraint)
            value, inner = "@answer", [{"name": "answer", "lark_grammar": source}]
            padding = "".join(space for space in SPACE if not compiler.can_start_with(_joined(source), space))
        answer = self._format.answer_rule(lark, self._opening, f"{lark.space(padding)} {value}")
        return _joined(self._after_thought(lark, answer), *inner), padding

    def calls(self, chat: Chat, beside_answer: bool, in_thought: bool = False) -> str | None:
        """None if calls need no grammar. With `in_thought`, only the calls that end an unclosed thought."""
        required = chat.tool_choice == "required"
        if not (required or beside_answer or any(tool.strict for tool in chat.tools)):
            return None
        tools = [tool for tool in chat.tools if chat.required_tool in (None, tool.name)]
        schemas = {
            tool.name: enforceable(tool.parameters) if required or tool.strict else None for tool in tools
        }
        if len(json.dumps(schemas)) > MAX_SOURCE:
            raise RequestError(f"the tools to enforce are too large: the limit is {MAX_SOURCE} characters")
        lark = Lark(self._marker_tokens)
        optional = not (required or beside_answer or in_thought)
        try:
            calls = self._format.calls_rule(
                lark, self._opening, schemas, allows_parallel_calls(chat), optional
            )
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise RequestError(f"a tool's parameters are not a valid JSON schema: {error}") from error
        return _joined(lark.source(calls) if in_thought else self._after_thought(lark, calls))

    def _after_thought(self, lark: Lark, rest: str) -> str:
        return lark.source(f"{self._format.thought_rule(lark, self._opening)} {rest}")


def _joined(main: str, *others: dict[str, str]) -> str:
    return json.dumps({"grammars": [{"lark_grammar": main}, *others]})


def _as_lark(constraint: Constraint) -> str:
    if constraint.kind == "regex":
        return f"start: /{regex_to_lark(constraint.source, 'dw')}/" if constraint.source else 'start: ""'
    if constraint.kind == "choice":
        choices = _parse(constraint.source, list[str])
        if not choices:
            raise RequestError("the list of choices is empty")
        return "start: CHOICE\nCHOICE: " + " | ".join(map(Lark({}).quote, choices))
    source = constraint.source
    if "::=" in _LARK_TEXT.sub("", source):
        try:
            source = grammar_from("gbnf", source)
        except ValueError as error:
            raise RequestError(f"the grammar is not valid: {error}") from error
    if "<" in _LARK_TEXT.sub("", source):
        raise RequestError("a grammar cannot name special tokens")
    return source


def _parse(source: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(source, type=kind)
    except msgspec.DecodeError as error:
        raise RequestError(f"the schema or list of choices is not valid: {error}") from error
