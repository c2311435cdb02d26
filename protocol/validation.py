"""Checks a value against a JSON schema, where a grammar could enforce only part of it.

A small schema can take any time to check, and the validator cannot be interrupted. So checks run in a child
process. Nothing is fetched.
"""

import json
from typing import Any

import jsonschema_rs

from .child.process import ChildFailed, ChildProcess
from .errors import RequestError

_LONGEST_MESSAGE = 300
_OLDER_DRAFTS = (jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator)

_child = ChildProcess(cpu_seconds=1, max_bytes=300_000_000)  # real schemas take milliseconds


async def check(subject: str, schema: Any, value: str | None) -> None:
    """`value` is JSON text; with None, only the schema is checked."""
    try:
        found = await _child.run_async(problem, subject, schema, value)
    except ChildFailed as error:
        raise RequestError(f"the schema of {subject} is too costly to check: it {error}") from None
    if found:
        raise RequestError(found)


def problem(subject: str, schema: Any, value: str | None) -> str:
    """Empty if there is none. Call it only in a child process."""
    try:
        validator = _validator(schema)
    except jsonschema_rs.ValidationError as error:
        return f"the schema of {subject} is not valid at {_place(error)}: {_shortened(error.message)}"
    try:
        if value is not None:
            validator.validate(json.loads(value))
    except jsonschema_rs.ValidationError as error:
        words = [step for step in error.schema_path if isinstance(step, str)]
        keyword = f"the keyword {words[-1]!r}" if words else "its schema"
        conditions = "".join(f" under 'if' and {word!r}" for word in words[:-1] if word in ("then", "else"))
        place = f"at {_place(error)}: {_shortened(error.message)}"
        return f"{subject} that the model wrote breaks {keyword}{conditions} {place}"
    except ValueError as error:
        return f"{subject} that the model wrote cannot be checked: {error}"
    return ""


def _validator(schema: Any) -> Any:
    """Many schemas name no draft, or the wrong one, so the first draft that takes the schema is used."""
    options: dict[str, Any] = {"validate_formats": True, "offline": True}
    try:
        return jsonschema_rs.validator_for(schema, **options)
    except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
        failure = error
    undeclared = {key: value for key, value in schema.items() if key != "$schema"}
    for draft in (jsonschema_rs.Draft202012Validator, *_OLDER_DRAFTS):
        try:
            return draft(undeclared, **options)
        except jsonschema_rs.ValidationError as error:
            failure = failure if isinstance(failure, jsonschema_rs.ValidationError) else error
    raise failure


def _place(error: jsonschema_rs.ValidationError) -> str:
    return "".join(f"/{step}" for step in error.instance_path) or "the top level"


def _shortened(message: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} … {message[-half:]}"
