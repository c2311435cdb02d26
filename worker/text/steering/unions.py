"""Tells when `oneOf` says no more than `anyOf`: when no value can match two of its alternatives."""

from itertools import combinations
from typing import Any

from .schema import TYPES, followed, json_type

_MOST_COMPARED = 100  # every pair is compared. A longer list is checked on the finished value instead


def are_exclusive(root: dict[str, Any], alternatives: list[Any]) -> bool:
    """False when in doubt."""
    if len(alternatives) > _MOST_COMPARED:
        return False
    schemas = [followed(root, schema) for schema in alternatives]
    return all(_values_differ(a, b) or _members_differ(root, a, b) for a, b in combinations(schemas, 2))


def _values_differ(a: dict[str, Any], b: dict[str, Any]) -> bool:
    first, second = _constants(a), _constants(b)
    if first is not None and second is not None:
        return not any(value in second for value in first)
    return _kinds(a).isdisjoint(_kinds(b))


def _members_differ(root: dict[str, Any], a: dict[str, Any], b: dict[str, Any]) -> bool:
    """One object needs a key that the other forbids, or gives other values."""
    if _kinds(a) & _kinds(b) != {"object"}:
        return False
    for one, other in ((a, b), (b, a)):
        own, others = one.get("properties", {}), other.get("properties", {})
        closed = other.get("additionalProperties") is False and "patternProperties" not in other
        for key in one.get("required", ()):
            if key not in others and closed:
                return True
            if _values_differ(followed(root, own.get(key)), followed(root, others.get(key))):
                return True
    return False


def _constants(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _kinds(schema: dict[str, Any]) -> set[str]:
    if (constants := _constants(schema)) is not None:
        return set(map(json_type, constants))
    names = schema.get("type", TYPES)
    return {
        "number" if name == "integer" else name for name in ([names] if isinstance(names, str) else names)
    }
