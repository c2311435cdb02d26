"""Turns a request's regular expression, list of choices or GBNF grammar into Lark."""

import re
from typing import Any

import msgspec
from llguidance import grammar_from, regex_to_lark

from ....protocol.errors import RequestError
from ....protocol.generation import Constraint
from .lark import Lark
from .patterns import check_optional_parts

# Strings, comments and regular expressions. One that is left open runs to the end of its line: if it failed
# to match, the search would scan the same line again from each later quote.
_LARK_TEXT = re.compile(r'"(?:\\.|[^"\\\n])*+"?|//.*|#.*|/(?:\\.|[^/\\\n])*+/?')
# Before a mask, llguidance writes out all the text that must come next, and checks no limit meanwhile. Forty
# rules that each name the next one twice make that terabytes. The last such option wins over the user's own.
_NO_FORCING = '\n%llguidance {"no_forcing": true}'


def as_lark(constraint: Constraint) -> str:
    source = constraint.source
    if constraint.kind == "choice":
        choices = parse_json(source, list[str])
        if not choices:
            raise RequestError("the list of choices is empty")
        return "start: CHOICE\nCHOICE: " + " | ".join(map(Lark({}).quote, choices))
    check_optional_parts(source)
    if constraint.kind == "regex":
        return f"start: /{regex_to_lark(source, 'dw')}/" if source else 'start: ""'
    if "::=" in _LARK_TEXT.sub("", source):
        try:
            source = grammar_from("gbnf", source)
        except ValueError as error:
            raise RequestError(f"the grammar is not valid: {error}") from error
    if "<" in _LARK_TEXT.sub("", source):
        raise RequestError("a grammar cannot name special tokens")
    return source + _NO_FORCING


def parse_json(source: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(source, type=kind)
    except msgspec.DecodeError as error:
        raise RequestError(f"the schema or list of choices is not valid: {error}") from error
