"""Picks, of all that pydantic finds wrong with a request, the one problem that the caller is told.

Every branch of a union reports. The branch that got furthest into the request is the one that the caller
meant. If the value suits none of them, the message lists what each one takes.
"""

import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

Path = list[str | int]

_SHOULD_BE = "Input should be "
# Pydantic's own words for these name the classes of the server, or its way to tell them apart.
_PLAIN_MESSAGES = {
    "model_type": _SHOULD_BE + "an object",
    "model_attributes_type": _SHOULD_BE + "an object",
    "dict_type": _SHOULD_BE + "an object",
    "union_tag_not_found": "Input should have a `type`",
}


def describe(data: Any, error: ValidationError) -> str:
    problems = _in_plausible_branches(error.errors(include_url=False))
    # A list that is only too long got furthest of all.
    problems = [problem for problem in problems if problem["type"] == "too_long"] or problems
    located = [(_path(data, problem), problem) for problem in problems]
    path, furthest = max(located, key=lambda pair: _progress(*pair))
    rivals = [problem for other, problem in located if other == path]
    cause = _alternatives(rivals) if _is_mismatch(furthest) and len(rivals) > 1 else _message(furthest)
    return f"{'.'.join(map(str, path))[:200]}: {cause[:500]}" if path else cause


def _in_plausible_branches(problems: list[ErrorDetails]) -> list[ErrorDetails]:
    """A branch that refuses an object's `type` has nothing to say about its other keys."""
    refusing = {problem["loc"][:-1] for problem in problems if _is_wrong_tag(problem)}
    return [
        problem
        for problem in problems
        if _is_wrong_tag(problem) or not any(problem["loc"][: len(branch)] == branch for branch in refusing)
    ]


def _is_wrong_tag(problem: ErrorDetails) -> bool:
    return problem["type"] == "literal_error" and problem["loc"][-1:] == ("type",)


def _is_mismatch(problem: ErrorDetails) -> bool:
    """The value is of another kind than the branch takes, and not merely past one of its limits."""
    return problem["type"] == "literal_error" or problem["type"].endswith(("_type", "_parsing"))


def _progress(path: Path, problem: ErrorDetails) -> tuple[int, list[int], bool, bool]:
    """Deeper is further, and then later in a list."""
    indexes = [step for step in path if isinstance(step, int)]
    return len(path), indexes, not _is_wrong_tag(problem), not _is_mismatch(problem)


def _message(problem: ErrorDetails) -> str:
    return _PLAIN_MESSAGES.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")


def _alternatives(mismatches: list[ErrorDetails]) -> str:
    """Each says "Input should be A, B or C", and perhaps then why parsing failed."""
    lists = (_message(each).removeprefix(_SHOULD_BE).partition(", unable to")[0] for each in mismatches)
    *others, last = dict.fromkeys(re.split(", | or ", ", ".join(lists)))
    return _SHOULD_BE + (f"{', '.join(others)} or {last}" if others else last)


def _path(data: Any, problem: ErrorDetails) -> Path:
    """Where the problem is in the request, without the names that pydantic gives to union branches."""
    path: Path = []
    steps = problem["loc"]
    for at, step in enumerate(steps, 1):
        if isinstance(data, dict) and step == data.get("type") and at < len(steps) and steps[at] in data:
            continue  # the branch of {"type": "thinking", "thinking": ...} is not that key
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and isinstance(step, int)):
            data = data[step]  # pyright: ignore[reportArgumentType, reportCallIssue]
            path.append(step)
    return [*path, steps[-1]] if problem["type"] == "missing" or "[key]" in steps[-1:] else path
