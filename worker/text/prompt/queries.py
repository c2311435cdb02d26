"""Answers `Tokenize` and `Detokenize` for any kind of worker."""

from array import array
from collections.abc import Callable
from typing import Protocol

import msgspec

from ....protocol.commands import Detokenize, Tokenize
from ....protocol.events import Detokenized, Tokenized
from ....protocol.generation import Prompt, Thinking
from ...runtime.background import Background, Lane, lane_for

_BULK_BYTES = 256 << 10  # about a tenth of a second of tokenizing


class TextCodec(Protocol):
    def packed_tokens(self, prompt: Prompt, thinking: Thinking) -> "array[int]": ...

    def detokenize(self, tokens: list[int]) -> str: ...


def answer_query(
    query: Tokenize | Detokenize,
    codec: TextCodec,
    background: Background,
    send: Callable[[Tokenized | Detokenized], None],
) -> None:
    def answer() -> Tokenized | Detokenized:
        if isinstance(query, Detokenize):
            return Detokenized(query.id, codec.detokenize(query.tokens))
        return Tokenized(query.id, codec.packed_tokens(query.prompt, query.thinking).tobytes())

    lane = lane_for(query.prompt) if isinstance(query, Tokenize) else Lane.TEXT
    # Unlike a prompt, a query is not bounded by the context.
    if lane is Lane.TEXT and len(msgspec.msgpack.encode(query)) > _BULK_BYTES:
        lane = Lane.BULK
    background.run(query.id, answer, send, lane)
