"""Rewrites a JSON schema into keywords that a grammar can enforce.

What cannot be said so is left out, which allows more values than the schema does. The result is then marked
as loose, and the finished value is checked against the original.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ....protocol.errors import RequestError
from .logic import LOGIC, as_alternatives, unique_lists
from .schema import followed, resolve
from .strings import rewrite_string, string_patterns
from .unions import are_exclusive

_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems")
_SCHEMA_LISTS = ("anyOf", "allOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties")
_NOTES = (
    "$defs",
    "definitions",
    "$schema",
    "$id",
    "id",
    "$anchor",
    "title",
    "description",
    "default",
    "examples",
    "discriminator",
)
_NEVER_ENFORCED = (
    *("contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("propertyNames", "uniqueItems", "$dynamicRef", "$recursiveRef", *LOGIC),
)
_RARELY_ENFORCED = ("minProperties", "maxProperties", "multipleOf", "patternProperties")
_STRUCTURE = frozenset(
    {"type", "enum", "const", "anyOf", "$ref", "properties", "required", "additionalProperties"}
    | {"items", "prefixItems", "additionalItems"}
)
# The bounds of a 64-bit integer or a double overflow llguidance, so wider ones are narrowed to this.
_LARGEST_BOUND = 9 * 10**18


class Strength(IntEnum):
    """How much of a schema to keep. Each is tried in turn, until one compiles."""

    ALL = 3
    SIMPLE = 2  # no conditions, and none of the keywords that compile only in some places
    STRUCTURE = 1  # types, keys and listed values


@dataclass(frozen=True)
class Enforced:
    schema: dict[str, Any]
    loose: bool


def enforceable(schema: Any, strength: Strength) -> Enforced:
    """Takes a schema from `with_portable_patterns`, which has checked its limits."""
    if schema is True:
        return Enforced({}, False)
    if not isinstance(schema, dict):
        raise RequestError("a JSON schema must be an object")
    try:
        return _Rewriter(schema, strength).run()
    except (TypeError, ValueError, AttributeError, KeyError):
        return Enforced({}, True)  # it is no valid schema, and the validator will say why


class _Rewriter:
    def __init__(self, root: dict[str, Any], strength: Strength) -> None:
        self._root, self._strength = root, strength
        self._loose = False
        self._references: dict[str, str] = {}  # by pointer, the names that they get under `$defs`
        self._waiting: list[str] = []

    def run(self) -> Enforced:
        schema, definitions = self._rewrite(self._root), {}
        while self._waiting:
            pointer = self._waiting.pop()
            definitions[self._references[pointer]] = self._rewrite(resolve(self._root, pointer))
        return Enforced(schema | {"$defs": definitions} if definitions else schema, self._loose)

    def _rewrite(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in ({}, True):  # Zod's "undefined"
            return {"enum": []}
        schema = {key: value for key, value in schema.items() if key not in _NOTES}
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        _rewrite_bounds(schema)
        _rewrite_property_names(self._root, schema)
        self._loose |= not rewrite_string(schema, look_aheads=self._strength is Strength.ALL)
        self._rewrite_logic(schema)
        self._drop(schema)
        self._move_reference(schema)
        for keyword, value in schema.items():
            if keyword in _SCHEMA_LISTS and isinstance(value, list):
                schema[keyword] = [self._rewrite(item) for item in value]
            elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
                schema[keyword] = {name: self._rewrite(item) for name, item in value.items()}
            elif keyword in _ONE_SCHEMA:
                schema[keyword] = self._rewrite(value)
        return schema

    def _rewrite_logic(self, schema: dict[str, Any]) -> None:
        clauses = []
        if self._strength is Strength.ALL:
            clauses = as_alternatives(self._root, schema)
            schema |= unique_lists(self._root, schema)
        if "oneOf" in schema:
            options = schema.pop("oneOf")
            rest = {key: schema[key] for key in ("type", "required") if key in schema}
            typed = [rest | followed(self._root, option) for option in options]
            self._loose |= not are_exclusive(self._root, typed)
            if "anyOf" in schema:
                clauses.append({"anyOf": options})
            else:
                schema["anyOf"] = options
        if clauses:
            schema["allOf"] = [*schema.pop("allOf", ()), *clauses]

    def _drop(self, schema: dict[str, Any]) -> None:
        dropped = schema.keys() & _NEVER_ENFORCED
        if self._strength <= Strength.SIMPLE:
            dropped |= schema.keys() & _RARELY_ENFORCED
        if self._strength is Strength.STRUCTURE:
            dropped |= schema.keys() - _STRUCTURE
        if "patternProperties" in dropped:
            schema["additionalProperties"] = True
        for keyword in dropped:
            del schema[keyword]
        self._loose |= bool(dropped)

    def _move_reference(self, schema: dict[str, Any]) -> None:
        """A pointer may lead anywhere, also into a part that is dropped, so its target gets a name."""
        pointer = schema.get("$ref", "#")
        if pointer == "#":
            return
        if resolve(self._root, pointer) is None:
            del schema["$ref"]  # an anchor, or a fault that the validator will name
            self._loose = True
            return
        if pointer not in self._references:
            self._references[pointer] = f"d{len(self._references)}"
            self._waiting.append(pointer)
        schema["$ref"] = f"#/$defs/{self._references[pointer]}"


def _rewrite_bounds(schema: dict[str, Any]) -> None:
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > _LARGEST_BOUND:
            schema[keyword] = sign * _LARGEST_BOUND


def _rewrite_property_names(root: dict[str, Any], schema: dict[str, Any]) -> None:
    """Zod's records and pydantic's dicts describe their keys with `propertyNames`."""
    if not isinstance(schema.get("propertyNames"), dict):
        return
    names = dict(followed(root, schema["propertyNames"]))
    if not rewrite_string(names, look_aheads=False):
        return
    if "const" in names:
        names["enum"] = [names.pop("const")]
    rules = names.keys() - {"type", "title", "description"}
    values = schema.get("additionalProperties", True)
    if rules and schema.keys() & {"properties", "patternProperties"}:
        return
    if rules == {"enum"} and isinstance(names["enum"], list):
        schema.update(properties=dict.fromkeys(map(str, names["enum"]), values), additionalProperties=False)
    elif pattern := _key_pattern(names, rules):
        schema.update(patternProperties={pattern: values}, additionalProperties=False)
    elif rules:
        return
    del schema["propertyNames"]


def _key_pattern(names: dict[str, Any], rules: set[str]) -> str | None:
    """The one pattern that says all that the rules do, if there is one."""
    if "pattern" in rules and rules <= {"pattern", "format"} and isinstance(names["pattern"], str):
        return names["pattern"]  # zod spells out a format as the pattern beside it
    lengths = rules <= {"minLength", "maxLength"} and all(isinstance(names[rule], int) for rule in rules)
    if rules and (lengths or (rules == {"format"} and isinstance(names["format"], str))):
        return f"^({string_patterns(names)[0]})$"
    return None
