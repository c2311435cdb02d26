"""Arguments with bare keys: a Python call, `(city="Oslo", n=2)`, or Gemma's `{city:<|"|>Oslo<|"|>,n:2}`."""

import json
from dataclasses import dataclass
from typing import Any

from ..steering.lark import Lark
from ..steering.schema_rules import SchemaRules
from .calls import ArgumentLayout, OpenCall
from .cursor import Reading
from .values import WORDS, ValueReader, python_words

_ANY_KEY = r"""/[^\s:=,{}()\[\]<"']{1,64}/"""
_PYTHON_CHARACTER = r"""([^'\\\n]|\\[\\'"nrt]|\\x[0-9a-f]{2})"""
_PYTHON_WORDS = {word: python for python, word in WORDS.items()}


@dataclass(frozen=True)
class LiteralArguments(ArgumentLayout):
    brackets: str = "()"
    assign: str = "="
    separator: str = ", "
    quote: str = ""  # a marker around strings, which then have no escapes; nested keys are then bare too

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return "Python call" if self.brackets == "()" else "bare keys"

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.quote,)

    def read(self, call: OpenCall) -> Reading[None]:
        values = ValueReader(call.cursor, self.quote, python=self.brackets == "()")
        yield from call.cursor.expect(self.brackets[0])
        yield from values.items(call.write, self.brackets[1], keyed=True)

    def rule(self, lark: Lark, name: str, schema: dict[str, Any] | None) -> str:
        rules = _ValueRules(lark, schema or {}, self)
        return lark.choice(rules.bare_object(option, self.brackets) for option in rules.objects())

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return self._write_members(arguments).join(self.brackets)

    def _write_members(self, members: dict[str, Any]) -> str:
        return self.separator.join(
            f"{key}{self.assign}{self._write(value)}" for key, value in members.items()
        )

    def _write(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{self.separator.join(map(self._write, value))}]"
        if isinstance(value, dict) and self.quote:
            return f"{{{self._write_members(value)}}}"
        if isinstance(value, dict):
            members = (f"{self._write(key)}: {self._write(item)}" for key, item in value.items())
            return f"{{{', '.join(members)}}}"
        if isinstance(value, str) and self.quote:
            return self.quote + value + self.quote
        text = json.dumps(value, ensure_ascii=False)
        return _PYTHON_WORDS.get(text, text) if self.brackets == "()" else text


class _ValueRules(SchemaRules):
    def __init__(self, lark: Lark, root: dict[str, Any], layout: LiteralArguments) -> None:
        super().__init__(lark, root)
        self._layout = layout
        self._comma = lark.loose(layout.separator)

    def value_rule(self, schema: Any) -> str:
        return self.lark.recursive(
            (id(self.root), json.dumps(schema)),
            lambda: self.lark.choice(map(self._option_rule, self.options(schema))),
        )

    def bare_object(self, schema: dict[str, Any], brackets: str) -> str:
        lark, assign = self.lark, self.lark.loose(self._layout.assign)
        members = self.members(
            schema,
            lambda key, value: f"{key} {assign} {self.value_rule(value)}",
            _ANY_KEY,
            self._comma,
            sort=True,
        )
        return f"{lark.quote(brackets[0])} {members} {lark.quote(brackets[1])}"

    def _option_rule(self, schema: dict[str, Any]) -> str:
        lark, quote, kind = self.lark, self._layout.quote, schema["type"]
        if kind == "array":
            return f'"[" {self.items(schema, self.value_rule, self._comma)} "]"'
        if quote and kind == "object":
            return self.bare_object(schema, "{}")
        if quote and kind == "string":
            return f"{lark.literal(quote)} {lark.text_then(self.string(schema), quote)}"
        python = "" if quote else self._python_rule(schema)
        return f"{self.json(schema)} | {python}" if python else self.json(schema)

    def _python_rule(self, schema: dict[str, Any]) -> str:
        """What a model that was trained on Python writes in place of JSON."""
        lark, kind = self.lark, schema["type"]
        if kind == "string":
            inside = rf"{self.string(schema)} & /[^'\\\n]*/"
            if not schema.keys() & {"const", "pattern", "format"}:  # these would see an escape's own letters
                inside = (
                    f"/{_PYTHON_CHARACTER}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
                )
            return lark.terminal(f'"\'" ({inside}) "\'"')
        if kind == "object":
            members = self.members(
                schema,
                lambda key, value: f"{self._quoted(key)} {lark.loose(': ')} {self.value_rule(value)}",
                _ANY_KEY,
                self._comma,
            )
            return f'"{{" {members} "}}"'
        return " | ".join(map(lark.quote, python_words(schema)))

    def _quoted(self, key: str) -> str:
        return self.lark.terminal(f'"\'" {key} "\'" | "\\"" {key} "\\""')
