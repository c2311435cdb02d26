"""Inputs for `limits.py`. Each module here has a list of them, `CASES`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

CHAT = "/v1/chat/completions"
CONTEXT = 131_072  # of the model `text`
PROMPT = 7_900_000  # bytes that nearly reach the limit on a prompt
FULL = 31_900_000  # bytes that nearly fill a body


@dataclass(frozen=True)
class Case:
    name: str
    route: str
    body: Callable[[], dict[str, Any] | bytes]  # a dict gets the model's name, and is sent as JSON
    # Or "vision", "embed" or "rerank". "tight" is `text` in a budget of 100 MB, "slow" has a slow template.
    model: str = "text"
    clients: int = 1  # how many send it at once. `body` is called for each
    leave_after: float | None = None  # seconds until they hang up
    must_answer: bool = False  # users send this, so a refusal is a failure


def chat(content: Any = "Hi", **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2} | fields
