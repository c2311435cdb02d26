"""The `context` of `/api/generate`: a conversation so far, which the app carries to its next request.

Apps treat it as an opaque list of integers. Ollama's holds tokens. This one holds the turns' text, so
that they go through the template like any other conversation.
"""

from array import array
from typing import Annotated

import msgspec

from ....protocol.errors import RequestError
from ..fields import MAX_MESSAGES
from ..wire import encode


class Context(msgspec.Struct, frozen=True):
    system: str = ""
    # Each prompt, and its response.
    turns: Annotated[tuple[tuple[str, str], ...], msgspec.Meta(max_length=MAX_MESSAGES)] = ()

    def pack(self) -> list[int]:
        data = encode(self)
        return array("H", data + b" " * (len(data) % 2)).tolist()


def unpack(numbers: list[int]) -> Context:
    try:
        return msgspec.json.decode(array("H", numbers), type=Context) if numbers else Context()
    except (OverflowError, RecursionError, ValueError, msgspec.DecodeError):
        raise RequestError("context: give the list that an earlier reply of this server ended with") from None
