"""Tool schemas for the templates that walk them by hand, as Gemma 4's and gpt-oss's do.

These show a `$ref` as "any", so the model would never see the fields of a nested type, and they fail on
a keyword of the wrong type or on a tool with no `properties`. Any other schema is left as it is.
"""

import json
from typing import Any

from ..steering.schema import followed

_MOST_GROWTH = 8  # references let a small schema stand for a huge one
_USUAL_TYPES = {"type": (str, list), "required": list, "description": str, "properties": dict}


def plain_schema(root: dict[str, Any], null_type: bool) -> dict[str, Any]:
    room = _MOST_GROWTH * len(json.dumps(root))

    def plain(schema: Any, within: tuple[str, ...]) -> Any:
        nonlocal room
        if not isinstance(schema, dict):
            return schema
        schema = _without_optional(schema)
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in within and room > 0:
            schema = followed(root, schema)
            room -= len(json.dumps(schema))
            return plain(schema, (*within, reference))
        schema = {
            key: value for key, value in schema.items() if isinstance(value, _USUAL_TYPES.get(key, object))
        }
        if "properties" in schema:
            schema["properties"] = {key: plain(value, within) for key, value in schema["properties"].items()}
        if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])  # gpt-oss concatenates it as text
        types = ["null"] if schema.get("type") == "null" else schema.get("type")
        if not null_type and isinstance(types, list) and "null" in types:
            schema |= {"type": [kind for kind in types if kind != "null"], "nullable": True}
        for keyword in schema.keys() & {"items", "additionalProperties"}:
            schema[keyword] = plain(schema[keyword], within)
        return schema

    shown = plain(root or {"type": "object"}, ("#",))
    return shown | {"properties": shown.get("properties", {})}


def _without_optional(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic's `Model | None`, as a reference that is nullable."""
    match schema.get("anyOf"):
        case [{"$ref": reference}, {"type": "null"}]:
            rest = {key: value for key, value in schema.items() if key != "anyOf"}
            return rest | {"$ref": reference, "nullable": True}
    return schema
