"""Writes the grammar of a whole reply: a free thought, then the constrained answer or calls.

A small schema can take any time or memory here, so this runs in a child process (see `grammar_cache`).
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Constraint, Tool
from ....protocol.validation import problem
from ..formats.calls import Schemas
from ..formats.format import Format, Opening
from ..steering.exactness import rules_are_exact
from ..steering.lark import SPACE, Lark
from ..steering.patterns import with_portable_patterns
from ..steering.rewrite import Enforced, Strength, enforceable
from ..steering.schema import Unenforceable
from ..steering.sources import as_lark, parse_json
from ..steering.trial import Trial

MAX_SOURCE = 256 << 10


def allows_parallel_calls(chat: Chat) -> bool:
    return chat.parallel_tool_calls and chat.required_tool is None


@dataclass(frozen=True)
class AnswerGrammar:
    source: str
    padding: str  # the white space that may come before the value without being part of it
    checked: Any = None  # the schema, if the grammar enforces only part of it


@dataclass(frozen=True)
class CallGrammar:
    sources: list[str]
    schemas: Schemas  # as they are enforced; None for a tool that takes any arguments
    checked: Schemas  # the schemas that it enforces only in part


@dataclass(frozen=True)
class ReplyGrammar:
    answer: AnswerGrammar | None = None
    calls: CallGrammar | None = None
    thought_calls: str = ""  # the source for only those calls that end an unclosed thought

    @property
    def sources(self) -> list[str]:
        return [*([self.answer.source] if self.answer else ()), *(self.calls.sources if self.calls else ())]


@dataclass(frozen=True, eq=False)
class ReplyStart:
    """What a grammar needs to know of the model, and of where the prompt leaves off."""

    format: Format
    marker_tokens: dict[str, int]
    opening: Opening
    has_call_token: bool = False


def write_grammar(
    start: ReplyStart, constraint: Constraint | None, chat: Chat, strongest: Strength
) -> ReplyGrammar:
    """`strongest` is the first strength to try."""
    return _Writer(start, strongest).write(constraint, chat)


class _Writer:
    def __init__(self, start: ReplyStart, strongest: Strength) -> None:
        self._format, self._marker_tokens, self._opening = start.format, start.marker_tokens, start.opening
        self._has_call_token = start.has_call_token
        self._strengths = [strength for strength in Strength if strength <= strongest]
        self._trial = Trial(start.marker_tokens.values())

    def write(self, constraint: Constraint | None, chat: Chat) -> ReplyGrammar:
        answer = self._answer(constraint) if constraint and chat.tool_choice != "required" else None
        may_call = chat.tools and chat.tool_choice != "none"
        calls = self._calls(chat, beside_answer=answer is not None) if may_call else None
        if not (calls and self._has_call_token and self._format.may_think(self._opening)):
            return ReplyGrammar(answer, calls)
        bare = self._calls_sources(calls.schemas, allows_parallel_calls(chat), optional=False, thought=False)
        return ReplyGrammar(answer, calls, bare[0])

    def _answer(self, constraint: Constraint) -> AnswerGrammar:
        if constraint.kind != "json_schema":
            source = as_lark(constraint)
            padding = "".join(
                space for space in SPACE if not self._trial.can_start_with(_joined(source), space)
            )
            main = self._answer_source(lambda lark: f"{lark.space(padding)} @answer")
            whole = _joined(main, {"name": "answer", "lark_grammar": source})
            self._trial.check(whole)
            return AnswerGrammar(whole, padding)

        def source_of(schema: dict[str, Any]) -> str:
            return _joined(self._answer_source(lambda lark: f"{lark.space()} {lark.json(schema)}"))

        schema = with_portable_patterns(parse_json(constraint.source, Any))
        enforced = self._strongest(schema, source_of)
        if enforced.loose:
            _check_schema("the answer", schema)
        return AnswerGrammar(source_of(enforced.schema), SPACE, schema if enforced.loose else None)

    def _calls(self, chat: Chat, beside_answer: bool) -> CallGrammar:
        required = chat.tool_choice == "required"
        tools = [tool for tool in chat.tools if chat.required_tool in (None, tool.name)]
        strict = [
            replace(tool, parameters=with_portable_patterns(tool.parameters))
            for tool in tools
            if required or tool.strict
        ]
        enforced = {tool.name: enforceable(tool.parameters, self._strengths[0]) for tool in strict}
        if len(json.dumps([each.schema for each in enforced.values()])) > MAX_SOURCE:
            raise RequestError(f"the tools to enforce are too large: the limit is {MAX_SOURCE} characters")

        def grammar() -> CallGrammar:
            schemas = {
                tool.name: enforced[tool.name].schema if tool.name in enforced else None for tool in tools
            }
            sources = self._calls_sources(
                schemas, allows_parallel_calls(chat), not (required or beside_answer)
            )
            for source in sources:
                self._trial.check(source)
            checked = {
                tool.name: tool.parameters for tool in strict if self._needs_check(enforced[tool.name])
            }
            return CallGrammar(sources, schemas, checked)

        try:
            result = grammar()
        except Unenforceable:  # each tool is tried alone, so that a hard schema loosens no other
            enforced = {tool.name: self._strongest_alone(tool) for tool in strict}
            result = grammar()
        for name, schema in result.checked.items():
            _check_schema(f"the tool {name!r}", schema)
        return result

    def _needs_check(self, arguments: Enforced) -> bool:
        assert self._format.calls
        return arguments.loose or not (self._format.calls.layout.is_json or rules_are_exact(arguments.schema))

    def _strongest_alone(self, tool: Tool) -> Enforced:
        return self._strongest(
            tool.parameters, lambda schema: self._calls_sources({tool.name: schema}, False, False)[0]
        )

    def _strongest(self, schema: Any, source_of: Callable[[dict[str, Any]], str]) -> Enforced:
        for strength in self._strengths:
            enforced = enforceable(schema, strength)
            with suppress(Unenforceable):
                self._trial.check(source_of(enforced.schema))
                return enforced
        return Enforced({}, loose=True)

    def _answer_source(self, value: Callable[[Lark], str]) -> str:
        lark = Lark(self._marker_tokens)
        answer = self._format.answer_rule(lark, self._opening, value(lark))
        return lark.source(f"{self._format.thought_rule(lark, self._opening)} {answer}")

    def _calls_sources(
        self, schemas: Schemas, parallel: bool, optional: bool, thought: bool = True
    ) -> list[str]:
        lark = Lark(self._marker_tokens)
        try:
            rules = self._format.calls_rules(lark, self._opening, schemas, parallel, optional)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise Unenforceable(f"a tool's parameters are not a valid JSON schema: {error}") from error
        start = self._format.thought_rule(lark, self._opening) if thought else ""
        return [_joined(lark.source(f"{start} {rule}")) for rule in rules]


def _check_schema(subject: str, schema: Any) -> None:
    """A schema that the validator cannot take is refused now, and not when the reply has ended."""
    if found := problem(subject, schema, None):
        raise RequestError(found)


def _joined(main: str, *others: dict[str, str]) -> str:
    return json.dumps({"grammars": [{"lark_grammar": main}, *others]})
