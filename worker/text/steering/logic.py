"""Rewrites `not`, `if`, dependencies, `oneOf` and `uniqueItems` as alternatives, where few are needed."""

from itertools import permutations
from typing import Any

from .schema import TYPES, followed

LOGIC = ("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas")

_MOST_CLAUSES = 4  # each may double the grammar
_MOST_PERMUTED = 4
_NOTES = ("title", "description", "$comment")
_OPPOSITES = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}


def as_alternatives(root: dict[str, Any], schema: dict[str, Any]) -> list[Any]:
    """Schemas that a value must match as well."""
    clauses = []
    if "not" in schema:
        clauses.append(_complement(root, schema["not"], schema))
    parts = [schema, *(part for part in schema.get("allOf", ()) if isinstance(part, dict))]
    for part in parts:
        if "if" in part and (unless := _complement(root, part["if"], schema)) is not None:
            branches = ([part["if"], part.get("then", True)], [unless, part.get("else", True)])
            clauses.append({"anyOf": [{"allOf": branch} for branch in branches]})
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for key, needs in schema.get(keyword, {}).items():
            present = {
                "allOf": [{"required": [key]}, {"required": needs} if isinstance(needs, list) else needs]
            }
            clauses.append({"anyOf": [{"properties": {key: False}}, present]})
    options = schema.get("oneOf", ())
    if 1 < len(options) <= _MOST_CLAUSES and all(followed(root, o).keys() == {"required"} for o in options):
        others = [_complement(root, option, schema) for option in options]
        only = ({"allOf": [option, *others[:at], *others[at + 1 :]]} for at, option in enumerate(options))
        clauses.append({"anyOf": list(only)})
    return [clause for clause in clauses if clause is not None][:_MOST_CLAUSES]


def unique_lists(root: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Keywords that follow from `uniqueItems`, where the items come from a list."""
    values = _listed(root, schema.get("items")) if schema.get("uniqueItems") is True else None
    if values is None or schema.keys() & {"enum", "const", "prefixItems"}:
        return {}
    most = min(len(values), schema.get("maxItems", len(values)))
    if len(values) > _MOST_PERMUTED or schema.get("type") != "array":
        return {"maxItems": most}
    sizes = range(schema.get("minItems", 0), most + 1)
    return {"enum": [list(items) for size in sizes for items in permutations(values, size)]}


def _listed(root: dict[str, Any], schema: Any) -> list[Any] | None:
    schema = followed(root, schema)
    return schema["enum"] if "enum" in schema else [True, False] if schema.get("type") == "boolean" else None


def _complement(root: dict[str, Any], schema: Any, context: Any) -> Any:
    """The values of `context` that do not match, or None where no short schema says that."""
    if not isinstance(schema, dict):
        return not schema
    context, options = followed(root, context), []
    for keyword, value in followed(root, schema).items():
        if keyword == "required":
            options += [{"type": "object", "properties": {key: False}} for key in value]
        elif keyword == "properties":
            for key, inner in value.items():
                unless = (
                    None
                    if "$ref" in schema
                    else _complement(root, inner, context.get("properties", {}).get(key))
                )
                if unless is None:
                    return None
                options.append({"type": "object", "required": [key], "properties": {key: unless}})
        elif keyword in ("const", "enum") and (listed := _listed(root, context)) is not None:
            excluded = list(map(repr, [value] if keyword == "const" else value))
            options.append({"enum": [item for item in listed if repr(item) not in excluded]})
        elif keyword == "type" and "integer" not in value:
            excluded = [value] if isinstance(value, str) else list(value)
            excluded += ["integer"] * ("number" in excluded)
            options.append({"type": [name for name in TYPES if name not in excluded]})
        elif keyword in _OPPOSITES and not isinstance(value, bool):
            options.append({"type": "number", _OPPOSITES[keyword]: value})
        elif keyword not in _NOTES:
            return None
    return {"anyOf": options} if options else False
