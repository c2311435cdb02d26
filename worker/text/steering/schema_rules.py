"""A JSON schema as grammar rules, for formats that do not write their arguments as JSON.

It takes a schema from `rewrite`. llguidance compiles the numbers, and any part that is written as JSON.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from llguidance import regex_to_lark

from .lark import ANY_TEXT, Lark
from .schema import MAX_DEPTH, TYPES, Unenforceable, as_arguments, json_type, resolve
from .strings import MORE_PATTERNS, string_patterns

_NOTES = frozenset({"$comment", "deprecated"})
_MOST_OPTIONS = 1000


class SchemaRules:
    def __init__(self, lark: Lark, root: dict[str, Any]) -> None:
        self.lark, self.root = lark, root

    def objects(self) -> list[dict[str, Any]]:
        """The forms that the arguments as a whole can take."""
        return self.options(as_arguments(self.root))

    def options(self, schema: Any, untyped: Sequence[str] = TYPES) -> list[dict[str, Any]]:
        """The schema as alternatives that each have one `type`. `untyped` stands in for "any type"."""
        options: list[dict[str, Any]] = []
        for flat in self._flattened(schema, 0):
            names = flat.get("type", untyped if flat.keys() <= _NOTES else TYPES)
            names = [names] if isinstance(names, str) else names
            if "const" in flat or "enum" in flat:
                values = flat.get("enum", [])
                if "const" in flat:
                    values = [flat["const"]] if flat["const"] in values or "enum" not in flat else []
                kinds = {"number" if name == "integer" else name for name in names}
                options += [_constant(value) for value in values if json_type(value) in kinds]
            else:
                if any(flat.get("properties", {}).get(key) is False for key in flat.get("required", ())):
                    names = [name for name in names if name != "object"]
                options += [
                    {**flat, "type": name} for name in names if name != "integer" or "number" not in names
                ]
            if len(options) > _MOST_OPTIONS:
                _refuse("anyOf", "it has too many alternatives")
        return options

    def json(self, schema: dict[str, Any]) -> str:
        """A part of the arguments that is written as JSON. Its references point into the root schema."""
        if MORE_PATTERNS in schema:
            schema = schema | {"allOf": [{"pattern": pattern} for pattern in schema[MORE_PATTERNS]]}
        part = _moved_references(schema)
        return self.lark.json(
            part if part == schema else {**part, "$defs": {"root": _moved_references(self.root)}}
        )

    def string(self, schema: dict[str, Any]) -> str:
        """A terminal expression for the string's own characters."""
        if "const" in schema:
            return self.lark.quote(schema["const"])
        patterns = string_patterns(schema)
        return " & ".join(f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns) or ANY_TEXT

    def items(self, schema: dict[str, Any], value_rule: Callable[[Any], str], separator: str) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        first, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # a tuple as draft 7 has it
            first, rest = rest, schema.get("additionalItems", True)
        first = first[:most]
        if not first and rest is not False and most != 0:
            first = [rest]
        tail = ""
        if first and rest is not False and (most is None or most > len(first)):
            bounds = f"{max(0, least - len(first))},{'' if most is None else most - len(first)}"
            tail = f"({separator} {value_rule(rest)}){{{bounds}}}"
        for place in reversed(range(len(first))):
            comma = separator if place else ""
            tail = self.lark.rule(f"{comma} {value_rule(first[place])} {tail}") + (
                "" if place < least else "?"
            )
        return tail

    def members(
        self,
        schema: dict[str, Any],
        member_rule: Callable[[str, Any], str],
        any_key: str,
        separator: str = "",
        sort: bool = False,
    ) -> str:
        """An object's members, in the schema's order or, with `sort`, also in alphabetical order."""
        for keyword in schema.keys() & {"minProperties", "maxProperties"}:
            _refuse(keyword, "this model's call format has no grammar for it")
        lark, required = self.lark, schema.get("required", [])
        declared = schema.get("properties", {})
        others = schema.get("additionalProperties", all(value is False for value in declared.values()))
        if patterns := schema.get("patternProperties"):
            if len(patterns) > 1 or declared or required:
                _refuse("patternProperties", "it must be one pattern, with no named properties beside it")
            ((pattern, others),) = patterns.items()
            any_key = f"{any_key} & {self.string({'pattern': pattern})}"
        properties = declared | {key: others or True for key in required if key not in declared}
        rules = {
            key: lark.rule(member_rule(lark.quote(key), value))
            for key, value in properties.items()
            if key in required or self.options(value)
        }
        other = ""
        if others is not False:
            other = lark.rule(
                member_rule(lark.text(any_key, [lark.quote(key) for key in properties]), others)
            )

        def sequence(keys: list[str]) -> str:
            # Built from the end: `first` is the rest when no member has been written, `later` when one has.
            later = f"({separator} {other})*" if other else ""
            first = f"({other} {later})?" if other else ""
            for key in reversed(keys):
                if key in required:
                    first, later = f"{rules[key]} {later}", lark.rule(f"{separator} {rules[key]} {later}")
                else:
                    first = lark.choice([f"{rules[key]} {later}", first])
                    later = lark.rule(f"({separator} {rules[key]})? {later}")
            return first

        orders = [list(rules), sorted(rules, key=str.lower)] if sort else [list(rules)]
        return lark.choice(dict.fromkeys(map(sequence, orders)))

    def _flattened(self, schema: Any, depth: int) -> Iterator[dict[str, Any]]:
        self.lark.charge(32)
        if depth > MAX_DEPTH:
            _refuse("$ref", "it leads back to itself")
        if not isinstance(schema, dict):
            yield from [{}] if schema else []
            return
        keyword = next((keyword for keyword in ("$ref", "anyOf", "allOf") if keyword in schema), None)
        rest = {key: value for key, value in schema.items() if key not in (keyword, "$defs")}
        if keyword is None:
            yield rest
        elif keyword == "anyOf":
            for option in schema[keyword]:
                yield from self._flattened(_merged(rest, option, keyword), depth + 1)
        else:
            parts = schema["allOf"] if keyword == "allOf" else [resolve(self.root, schema["$ref"])]
            for part in parts:
                rest = _merged(rest, _refuse(keyword, "it leads nowhere") if part is None else part, keyword)
            yield from self._flattened(rest, depth + 1)


def _merged(schema: Any, other: Any, keyword: str) -> Any:
    if schema is False or not isinstance(other, dict):
        return other and schema
    merged = {**other, **schema}
    for key in (schema.keys() & other.keys()) - _NOTES:
        if key == "required":
            merged[key] = [*schema[key], *other[key]]
        elif schema[key] == other[key]:
            continue
        elif key == "properties":
            merged[key] = schema[key] | {
                name: _both(schema[key].get(name, True), value) for name, value in other[key].items()
            }
        elif key in ("anyOf", "allOf", "$ref"):
            merged["allOf"] = [*schema.get("allOf", ()), *other.get("allOf", ())]
            merged["allOf"] += [
                {name: other[name]} for name in ("anyOf", "$ref") if name in schema and name in other
            ]
        elif key in ("type", "enum"):
            first, second = (
                [part[key]] if isinstance(part[key], str) else part[key] for part in (schema, other)
            )
            merged[key] = [value for value in first if value in second]
            merged[key] += ["integer"] * (key == "type" and {"integer", "number"} <= {*first} ^ {*second})
        elif key == "pattern":
            merged[MORE_PATTERNS] = [*schema.get(MORE_PATTERNS, ()), other[key]]
        elif key.startswith(("min", "max")):
            merged[key] = (max if key.startswith("min") else min)(schema[key], other[key])
        else:
            _refuse(keyword, f"its parts each set {key!r}")
    return merged


def _both(first: Any, second: Any) -> Any:
    if first is False or second is False:
        return False
    return second if first is True else {"allOf": [first, second]}


def _constant(value: Any) -> dict[str, Any]:
    schema = {"type": json_type(value), "const": value}
    if isinstance(value, dict):
        properties = {key: {"const": item} for key, item in value.items()}
        return schema | {"properties": properties, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        return schema | {
            "prefixItems": [{"const": item} for item in value],
            "minItems": len(value),
            "items": False,
        }
    return schema


def _moved_references(node: Any) -> Any:
    if isinstance(node, list):
        return [_moved_references(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _moved_references(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved


def _refuse(keyword: str, reason: str) -> NoReturn:
    raise Unenforceable(f"the keyword {keyword!r} cannot be enforced: {reason}")
