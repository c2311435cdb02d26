"""The content of messages, and what becomes of content that is unknown or invalid.

A client sends its whole history with every turn, so to refuse one item would end the conversation for good.
The model gets the item's text instead, or a note that it was left out.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from .body import Body
from .conversation import Attachment, Part
from .wire import encode

# The keys under which the APIs put words. Other strings are ids, base64 or encrypted.
_TEXTS = {"text", "content", "output", "summary", "message", "title", "query", "stdout", "stderr", "refusal"}

T = TypeVar("T")


class Content(Body):
    """One element of a message's content."""

    def parts(self) -> list[Part]:
        """What it adds to the message's text and images."""
        return []


def parts_of(content: str | Sequence[Content]) -> list[Part]:
    return [content] if isinstance(content, str) else [part for each in content for part in each.parts()]


class TextPart(Content):
    type: Literal["text", "input_text", "output_text", "summary_text", "reasoning_text"]
    text: str

    def parts(self) -> list[Part]:
        return [self.text]


class Unknown(Content):
    """Stands for a block or an item of any type that is not listed."""

    type: Literal["unknown"] = "unknown"
    kind: str = "item"
    text: str = ""

    def parts(self) -> list[Part]:
        # The newline keeps it apart in an assistant's message, whose texts are joined with nothing between.
        return [self.text + "\n" if self.text else Attachment(self.kind)]


def _text_of(value: Any, key: str = "") -> str:
    if isinstance(value, dict):
        return "\n".join(filter(None, map(_text_of, value.values(), value)))
    if isinstance(value, list):
        return "\n".join(filter(None, (_text_of(inner, key) for inner in value)))
    return value if isinstance(value, str) and key in _TEXTS else ""


def _or_unknown(item: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(item)
    except ValidationError as error:
        if error.errors()[0]["type"] != "union_tag_invalid":
            raise
    kind = str(item["type"])[:64].removeprefix("input_").removesuffix("_url")  # as in `input_audio`
    return Unknown(kind=kind, text=_text_of(item))


def _blocks(content: Any) -> list[dict[str, Any]]:
    listed = content if isinstance(content, list) else []
    return [block for block in listed if isinstance(block, dict) and "type" in block]


def _is_result(item: dict[str, Any]) -> bool:
    return item.get("role") in ("tool", "function") or str(item.get("type")).endswith(("_result", "_output"))


def _with_plain_results(item: dict[str, Any]) -> dict[str, Any]:
    """Programs pass on whatever a tool returned, such as a number or an object. It is given as JSON."""
    content = item.get(key := "output" if "output" in item else "content")
    if any(map(_is_result, _blocks(content))):  # as in a user's message to Anthropic
        return item | {key: [*map(_with_plain_results, _blocks(content))]}
    if not _is_result(item) or isinstance(content, str | None):
        return item
    return item | {key: _text_of(content, key) if _blocks(content) else encode(content).decode()}


def _with_readable_history(items: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    def readable(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        for attempt in (item, _with_plain_results(item)):
            with suppress(ValidationError):
                return validate([attempt])[0]
        # A message that only the client's program wrote is history too, even if it is the last.
        role, has_result = item.get("role"), any(map(_is_result, [item, *_blocks(item.get("content"))]))
        if item is items[-1] and role != "system" and not has_result:
            return item
        text = _text_of(item) or Attachment("message").note
        return {"role": role if role in ("assistant", "system") else "user", "content": text}

    try:
        return validate(items)
    except ValidationError as error:
        if not isinstance(items, list) or error.errors()[0]["type"] == "too_long":
            raise
    return validate([*map(readable, items)])


# A union of models that are told apart by `type`, and that takes any other type too.
OrUnknown = Annotated[T | Unknown, Field(discriminator="type"), WrapValidator(_or_unknown)]
# For a list of messages: an invalid one gives way to its text, unless the user has just written it.
READABLE_HISTORY = WrapValidator(_with_readable_history)
