"""What a JSON schema asks of a string, as regular expressions that must match the whole of it."""

import re
from typing import Any

from .patterns import CHARACTER_CLASS
from .schema import Unenforceable

_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|\d\d(0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-f]{1,4}"
_CLOCK = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}(:{_HEX}){{7}}|({_HEX}(:{_HEX}){{0,3}})?::({_HEX}(:{_HEX}){{0,2}})?",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}

_IRI = r"""[^\s<>"{}|\\^`]*"""
# Loose patterns for the other formats that JSON Schema defines. An unknown one, such as pydantic's "path",
# restricts nothing.
_OUTLINES = {
    "idn-email": r"^[^\s@]+@[^\s@]+$",
    "idn-hostname": r"^[^\s/:@]+$",
    "iri": f"^[A-Za-z][A-Za-z0-9+.-]*:{_IRI}$",
    "iri-reference": f"^{_IRI}$",
    "uri-reference": r"^([\w.~:/?#@!$&'()*+,;=\[\]-]|%[0-9A-Fa-f]{2})*$",
    "uri-template": r"""^[^\s<>"|\\^`]*$""",
    "json-pointer": "^(/([^~/]|~[01])*)*$",
    "relative-json-pointer": "^(0|[1-9][0-9]*)(#|(/([^~/]|~[01])*)*)$",
    "regex": "",
}
_UUID_VERSION = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# These stand in exactly for zod's email and duration, and pydantic's Decimal.
_KNOWN_LOOK_AHEADS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)": r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*",
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        f"^({_FORMATS['duration']})$"
    ),
}
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_PATTERN_PART = re.compile(rf"\\.|{CHARACTER_CLASS}|\(\?<?[=!]|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")

MORE_PATTERNS = "x-patterns"  # where the parts of an `allOf` each have a pattern


def string_patterns(schema: dict[str, Any]) -> list[str]:
    patterns = []
    if schema.keys() & {"minLength", "maxLength"}:
        patterns.append(f"(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})")
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            raise Unenforceable(f"the keyword 'format' cannot be enforced: {schema['format']!r} is unknown")
        patterns.append(_FORMATS[schema["format"]])
    if "pattern" in schema:
        patterns += map(_whole_match, [schema["pattern"], *schema.get(MORE_PATTERNS, ())])
    return patterns


def rewrite_string(schema: dict[str, Any], look_aheads: bool) -> bool:
    """Puts formats and patterns as a grammar takes them. Returns whether they still say all that they did."""
    exact, more = True, []
    name = schema.get("format")
    if isinstance(name, str) and name not in _FORMATS:
        del schema["format"]
        if name in _OUTLINES:
            exact = False
            more += filter(None, [_OUTLINES[name]])
        elif name[:-1] == "uuid" and name[-1].isdigit():
            more.append(_UUID_VERSION % name[-1])
    if isinstance(pattern := schema.pop("pattern", None), str):
        for known, plain in _KNOWN_LOOK_AHEADS.items():
            if pattern.startswith(known):
                pattern = plain + pattern.removeprefix(known)
        plain, leading = _without_look_around(pattern)
        exact &= plain == pattern
        more = [*filter(None, [plain]), *(leading if look_aheads else ()), *more]
    if more:
        schema["pattern"] = more[0]
    if more[1:]:
        schema["allOf"] = [*schema.get("allOf", ()), *({"pattern": pattern} for pattern in more[1:])]
    return exact


def _without_look_around(pattern: str) -> tuple[str, list[str]]:
    """A pattern that matches at least as much, and the look-aheads at its start as patterns of their own."""
    kept: list[str] = []
    leading: list[str] = []
    depth, inside = 0, []
    for part in _PATTERN_PART.findall(pattern):
        if _BACK_REFERENCE.fullmatch(part):
            return "", []
        if depth or part in _LOOK_AROUND:
            depth += part.startswith("(") - (part == ")")
            inside.append(part)
            if not depth:
                plain = not any(other in _LOOK_AROUND for other in inside[1:])
                leading += [f"^({''.join(inside[1:-1])})"] * (kept == ["^"] and inside[0] == "(?=" and plain)
                inside = []
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return "".join(kept), [] if "|" in kept else leading


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string unless it is anchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += part.startswith("(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    return "|".join(map(_whole_branch, branches))


def _whole_branch(parts: list[str]) -> str:
    starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
    inner = "".join(parts[starts : len(parts) - ends]).replace("$|^", "|")
    return f"{'' if starts else '(?s:.*)'}({inner}){'' if ends else '(?s:.*)'}"
