"""JSON schemas: their limits, their references, and the keys and types that they allow."""

from typing import Any
from urllib.parse import unquote

from ....protocol.errors import RequestError

MAX_DEPTH = 64
MAX_NODES = 20_000
MAX_PROPERTIES = 1000

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")


class Unenforceable(RequestError):
    """No grammar matches this schema exactly. A looser one may do, with a check of the finished value."""


def check_limits(schema: dict[str, Any]) -> None:
    level, nodes, references = [schema], 0, set()
    for _ in range(MAX_DEPTH):
        objects = [node for node in level if isinstance(node, dict)]
        references.update(node["$ref"] for node in objects if isinstance(node.get("$ref"), str))
        if any(len(_children(node.get("properties"))) > MAX_PROPERTIES for node in objects):
            raise RequestError(f"the schema is too large: an object has over {MAX_PROPERTIES} properties")
        level = [child for node in level for child in _children(node)]
        nodes += len(level)
        if nodes > MAX_NODES:
            raise RequestError(f"the schema is too large: it has over {MAX_NODES} values")
    if level:
        raise RequestError(f"the schema is too deep: it nests over {MAX_DEPTH} levels")
    for reference in references:
        _refuse_circle(schema, reference)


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


# The call parsers use the functions below. They take any JSON, since only enforced tools are checked.


def declared_keys(root: Any) -> set[str]:
    maps = (schema.get("properties") for schema in _alternatives(root, root))
    return {key for properties in maps if isinstance(properties, dict) for key in properties}


def required_keys(root: Any) -> set[str]:
    return {key for key in _children(followed(root, root).get("required")) if isinstance(key, str)}


def member_schema(root: Any, parent: Any, key: str) -> dict[str, Any]:
    options = []
    for schema in _alternatives(root, parent):
        properties = schema.get("properties")
        if isinstance(properties, dict) and key in properties:
            options.append(properties[key])
        else:
            options += [schema.get("additionalProperties"), *_children(schema.get("patternProperties"))]
    return {"anyOf": options}


def item_schema(root: Any, parent: Any, place: int) -> dict[str, Any]:
    options = []
    for schema in _alternatives(root, parent):
        first = next((v for v in (schema.get("prefixItems"), schema.get("items")) if isinstance(v, list)), [])
        options.append(first[place] if place < len(first) else schema.get("items"))
    return {"anyOf": options}


def allowed_types(root: Any, value_schema: Any) -> tuple[set[str], set[str]]:
    """The types that a value may have, and the strings that are listed for it. Empty if nothing says."""
    types: set[str] = set()
    strings: set[str] = set()
    for schema in _alternatives(root, value_schema):
        names = schema.get("type")
        types.update(name for name in (names if isinstance(names, list) else [names]) if name in TYPES)
        values = [schema["const"]] if "const" in schema else _children(schema.get("enum"))
        types.update(map(json_type, values))
        strings.update(value for value in values if isinstance(value, str))
        if schema.get("nullable") is True:
            types.add("null")
    return types, strings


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
