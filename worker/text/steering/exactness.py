"""Tells when `SchemaRules` allows just the values that a schema does, so that they need no check."""

from collections.abc import Iterator
from typing import Any

from .schema import allowed_types, followed

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_RULES = frozenset(
    {*_BOUNDS, "minLength", "maxLength", "pattern", "format", "minItems", "maxItems", "items", "prefixItems"}
    | {"properties", "patternProperties", "additionalProperties", "required"}
)


def rules_are_exact(root: dict[str, Any]) -> bool:
    """Takes a schema from `rewrite`. False when in doubt."""
    return all(_is_exact(root, schema) for schema in _schemas(root))


def _is_exact(root: dict[str, Any], schema: dict[str, Any]) -> bool:
    has_rules = not _RULES.isdisjoint(schema)
    # `SchemaRules` merges schemas only key by key, and does not test listed values against other keywords.
    if "allOf" in schema or (has_rules and schema.keys() & {"$ref", "anyOf", "enum", "const"}):
        return False
    if not isinstance(schema.get("anyOf", []), list):
        return False  # it is no valid schema, and the validator will say why
    # A string with no quotes may be read as a value of another type, which has rules of its own.
    types, _ = allowed_types(root, schema)
    if not types:
        return not has_rules or schema is root
    others = types - {"string", "null", "boolean"}
    options = [followed(root, option) for option in schema.get("anyOf", ())]
    is_restricted = any(option.keys() & {*_RULES, "anyOf", "enum", "const"} for option in options)
    return not ("string" in types and others and (has_rules or is_restricted))


def _schemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _schemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword in ("properties", "patternProperties", "$defs"):
            if isinstance(members := node.get(keyword), dict):
                yield from _schemas(list(members.values()))
        for keyword in ("anyOf", "items", "prefixItems", "additionalItems", "additionalProperties"):
            yield from _schemas(node.get(keyword))
