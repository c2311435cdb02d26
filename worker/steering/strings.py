"""What a JSON schema asks of a string, as regular expressions that must match the whole of it."""

from typing import Any

from ...protocol.errors import RequestError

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


def string_patterns(schema: dict[str, Any]) -> list[str]:
    patterns = []
    if schema.keys() & {"minLength", "maxLength"}:
        patterns.append(f"(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})")
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            raise RequestError(f"the keyword 'format' cannot be enforced: {schema['format']!r} is unknown")
        patterns.append(_FORMATS[schema["format"]])
    if "pattern" in schema:
        patterns.append(_whole_match(schema["pattern"]))
    return patterns


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string unless it is anchored."""
    anchored_end = pattern.endswith("$") and not pattern.endswith("\\$")
    inner = (pattern[:-1] if anchored_end else pattern).removeprefix("^").replace("$|^", "|")
    return ("" if pattern.startswith("^") else "(?s:.*)") + f"({inner})" + ("" if anchored_end else "(?s:.*)")
