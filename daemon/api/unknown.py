"""What becomes of the parts of a conversation that mlxd cannot read.

A client sends its whole history with every turn, so to refuse one item would end the conversation for good.
The model gets the item's text instead, or a note that it was left out.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from .body import Body
from .conversation import Attachment, Part

# Where the APIs put words. Other strings are ids, base64 or encrypted.
_TEXT_KEYS = {"text", "content", "output", "summary", "message", "title", "query", "stdout", "stderr"}

T = TypeVar("T")


class Unknown(Body):
    """Stands for a block or an item of any type that is not listed."""

    type: Literal["unknown"] = "unknown"
    kind: str = "item"
    text: str = ""

    def parts(self) -> list[Part]:
        # The newline keeps it apart in an assistant's message, whose texts are joined with nothing between.
        return [self.text + "\n" if self.text else Attachment(self.kind)]


def _text_of(item: dict[str, Any]) -> str:
    def texts(value: Any, key: str) -> Iterator[str]:
        if isinstance(value, dict):
            for inner_key, inner in value.items():
                yield from texts(inner, inner_key)
        elif isinstance(value, list):
            for inner in value:
                yield from texts(inner, key)
        elif isinstance(value, str) and value and key in _TEXT_KEYS:
            yield value

    return "\n".join(texts(item, ""))


def _or_unknown(item: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(item)
    except ValidationError as error:
        if error.errors()[0]["type"] != "union_tag_invalid":
            raise
    kind = str(item["type"])[:64].removeprefix("input_").removesuffix("_url")  # as in `input_audio`
    return Unknown(kind=kind, text=_text_of(item))


def _with_readable_history(items: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    def readable(item: Any) -> Any:
        try:
            return validate([item])[0] if isinstance(item, dict) else item
        except ValidationError:
            role = "assistant" if item.get("role") == "assistant" else "user"
            return {"role": role, "content": _text_of(item) or Attachment("message").note}

    try:
        return validate(items)
    except ValidationError as error:
        if not isinstance(items, list) or error.errors()[0]["type"] == "too_long":
            raise
    return validate([*map(readable, items[:-1]), *items[-1:]])


# A union of models that are told apart by `type`, and that takes any other type too.
OrUnknown = Annotated[T | Unknown, Field(discriminator="type"), WrapValidator(_or_unknown)]
# For a list of messages: an invalid one gives way to its text, unless it is the last.
READABLE_HISTORY = WrapValidator(_with_readable_history)
