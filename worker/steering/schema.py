"""JSON schemas: their limits, the types they allow, and rewrites into what llguidance enforces."""

from typing import Any
from urllib.parse import unquote

from ...protocol.errors import RequestError
from .strings import string_patterns

MAX_DEPTH = 64
MAX_NODES = 20_000

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems", "propertyNames", "contains", "not")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")

# The formats that JSON Schema defines. Any other is a note to the reader, as pydantic's "path" is.
_FORMATS = frozenset(
    {
        *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
        *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
        *("json-pointer", "relative-json-pointer", "regex"),
    }
)
_UUID_VERSION = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# Look-ahead cannot be enforced. These stand in for zod's email and duration, and pydantic's Decimal.
_LOOK_AHEADS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)": r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*",
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        f"^({string_patterns({'format': 'duration'})[0]})$"
    ),
}
# The bounds of a 64-bit integer or a double overflow llguidance, so wider ones are narrowed to this.
_LARGEST_BOUND = 9 * 10**18


def enforceable(schema: Any) -> dict[str, Any]:
    """The same schema in keywords that llguidance knows, where there are such."""
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise RequestError("a JSON schema must be an object")
    level, nodes, references = [schema], 0, set()
    for _ in range(MAX_DEPTH):
        targets = (node.get("$ref") for node in level if isinstance(node, dict))
        references.update(target for target in targets if isinstance(target, str))
        level = [child for node in level for child in _children(node)]
        nodes += len(level)
        if nodes > MAX_NODES:
            raise RequestError(f"the schema is too large: it has over {MAX_NODES} values")
    if level:
        raise RequestError(f"the schema is too deep: it nests over {MAX_DEPTH} levels")
    for reference in references:
        _refuse_circle(schema, reference)
    return _rewritten(schema, schema) or {}


def _refuse_circle(root: dict[str, Any], reference: Any) -> None:
    for _ in range(MAX_DEPTH):
        target = resolve(root, reference)
        if not isinstance(target, dict) or "$ref" not in target:
            return
        reference = target["$ref"]
    raise RequestError("the keyword '$ref' cannot be enforced: it leads back to itself")


def as_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    return {**schema, "type": "object"}


def resolve(root: dict[str, Any], reference: Any) -> Any:
    """What a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and key.isdecimal() and len(key) < 9 and int(key) < len(target):
            target = target[int(key)]
        else:
            target = target.get(key) if isinstance(target, dict) else None
    return target


def followed(root: dict[str, Any], schema: Any) -> dict[str, Any]:
    """The schema with its `$ref` replaced by what that points to."""
    if not isinstance(schema, dict):
        return {}
    target = resolve(root, schema.get("$ref"))
    if not isinstance(target, dict):
        return schema
    return target | {keyword: value for keyword, value in schema.items() if keyword != "$ref"}


def json_type(value: Any) -> str:
    """Integers count as numbers."""
    names = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def property_types(root: Any, key: str) -> tuple[set[str], set[str]]:
    """The types that an argument may have, and the strings that are listed as its values.

    Both are empty if the schema, which may be anything, does not say.
    """
    types: set[str] = set()
    strings: set[str] = set()
    for parent in _alternatives(root, root):
        for schema in _alternatives(root, _property(parent, key)):
            names = schema.get("type")
            types.update(name for name in (names if isinstance(names, list) else [names]) if name in TYPES)
            values = [schema["const"]] if "const" in schema else _children(schema.get("enum"))
            types.update(map(json_type, values))
            strings.update(value for value in values if isinstance(value, str))
            if schema.get("nullable") is True:
                types.add("null")
    return types, strings


def _property(parent: dict[str, Any], key: str) -> Any:
    properties = parent.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return {"anyOf": [parent.get("additionalProperties"), *_children(parent.get("patternProperties"))]}


def _alternatives(root: Any, schema: Any) -> list[dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    waiting = [schema]
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(resolve(root, schema.get("$ref")))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _children(schema.get(keyword))
    return list(found.values())


def _children(node: Any) -> list[Any]:
    return list(node.values()) if isinstance(node, dict) else node if isinstance(node, list) else []


def _rewritten(root: dict[str, Any], schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_LISTS and isinstance(value, list):
            schema[keyword] = [_rewritten(root, item) for item in value]
        elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
            schema[keyword] = {name: _rewritten(root, item) for name, item in value.items()}
        elif keyword in _ONE_SCHEMA:
            schema[keyword] = _rewritten(root, value)

    if schema.get("not") == {}:  # Zod's "undefined"
        return {"enum": []}
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.pop("discriminator", None) and "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")  # a discriminator keeps the alternatives apart
    _rewrite_string(schema)
    _rewrite_bounds(schema)
    _rewrite_property_names(root, schema)
    return schema


def _rewrite_bounds(schema: dict[str, Any]) -> None:
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > _LARGEST_BOUND:
            schema[keyword] = sign * _LARGEST_BOUND


def _rewrite_string(schema: dict[str, Any]) -> None:
    name = schema.get("format")
    if isinstance(name, str) and name not in _FORMATS:
        del schema["format"]
        if name[:-1] == "uuid" and name[-1].isdigit():
            schema.setdefault("pattern", _UUID_VERSION % name[-1])
    if isinstance(pattern := schema.get("pattern"), str):
        for look_ahead, plain in _LOOK_AHEADS.items():
            if pattern.startswith(look_ahead):
                schema["pattern"] = plain + pattern.removeprefix(look_ahead)


def _rewrite_property_names(root: dict[str, Any], schema: dict[str, Any]) -> None:
    """Zod's records and pydantic's dicts describe their keys with `propertyNames`."""
    if not isinstance(schema.get("propertyNames"), dict):
        return
    names = dict(followed(root, schema["propertyNames"]))
    _rewrite_string(names)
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
