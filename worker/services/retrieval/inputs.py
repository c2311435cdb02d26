"""Texts to the rows of tokens that a model reads. Runs on background threads, and imports no MLX."""

from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice, product, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ....protocol.commands import Embed, Rerank
from ....protocol.errors import Fault, RequestError
from ....protocol.generation import Chat, Infill, Prompt, RawText, Thinking
from ...text.prompt.windows import WINDOW, token_runs
from .recipe import Recipe

MAX_WINDOWED_TOKENS = 1 << 20  # in a request's windows, not counting the first of each text
CHARACTERS_PER_TOKEN = 8  # generous, so that one run of a huge text nearly always has the tokens needed


class Row(NamedTuple):
    tokens: NDArray[np.int32]
    segments: NDArray[np.int8]  # which text of a pair each token belongs to, as the model counts them
    unpooled: int = 0  # leading tokens that the pooling leaves out
    weight: int = 1  # of this window, in the average that is its text's vector
    text: int = 0  # its text's place in the request


class _FramePiece(NamedTuple):
    """A stretch of the tokenizer's frame: either fixed tokens, or the place of a text."""

    text: int | None
    tokens: list[int]
    segment: int


def text_name(command: Embed | Rerank, number: int) -> str:
    return f"{'input' if isinstance(command, Embed) else 'document'} {number}"


def too_long(what: str, tokens: int, context: int) -> RequestError:
    count = f"over {2 * context}" if tokens > 2 * context else tokens  # a huge text is not read to its end
    return RequestError(
        f"{what} is too long: {count} tokens, and this model's maximum context length is {context} tokens. "
        "Shorten it, or set truncate to true.",
        Fault.CONTEXT_OVERFLOW,
    )


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps, when the longer one is cut first."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def pair_windows(
    query: int, document: int, room: int, truncate: bool | None
) -> Iterator[tuple[slice, slice]]:
    """Given their lengths, each window of the query with each of the document. Truncation keeps the first."""
    # A whole query is worth more than long windows of the document, until it leaves them little room.
    whole_query = not truncate and query <= 0.75 * room
    sizes = (query, room - query) if whole_query else share_room(query, document, room)
    pairs = product(_windows(query, sizes[0]), _windows(document, sizes[1]))
    return islice(pairs, 1 if truncate else None)


def tokens_needed(context: int, truncate: bool | None) -> int:
    """How much of a text is worth tokenizing. The rest is cut anyway, or the request is refused."""
    return 2 * context + (MAX_WINDOWED_TOKENS if truncate is None else 0)


def _windows(length: int, size: int) -> list[slice]:
    """An empty text has one too."""
    return [slice(start, start + size) for start in range(0, length or 1, size or 1)]


class Inputs:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._special = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._recipe = recipe
        self._vocabulary = vocabulary
        self._single, self._pair = self._frame("a"), self._frame("a", "b")
        self._opening, self._closing = self._single[0].tokens, self._single[-1].tokens
        self._prompt_tokens, self._unpooled = self._read(recipe.prompt, WINDOW), 0
        if recipe.prompt and not recipe.pool_prompt:
            self._unpooled = len(self._opening) + len(self._prompt_tokens)

    def single(self, item: str | list[int], what: str, context: int, truncate: bool | None) -> Iterator[Row]:
        if isinstance(item, list):
            prompt, tokens = [], self._given(item, what, context)
        else:
            # The prompt's last token may merge with the text's first, so the two are tokenized together.
            tokens = self._read(self._recipe.prompt + item, tokens_needed(context, truncate))
            pairs = zip(tokens, self._prompt_tokens, strict=False)
            prompt = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        room = context - _fixed_length(self._single)
        if len(tokens) > room and (truncate is False or len(prompt) >= room):
            raise too_long(what, len(tokens) + context - room, context)
        text, unpooled = tokens[len(prompt) :], 0 if isinstance(item, list) else self._unpooled
        for window in _windows(len(text), room - len(prompt))[: 1 if truncate else None]:
            row = self._fill(self._single, [prompt + text[window]], what, unpooled)
            yield row._replace(weight=len(text[window]) or 1)

    def pair_rows(self, command: Rerank, context: int) -> Iterator[Iterator[Row]]:
        """The rows of each document."""
        truncate, limit = command.truncate, command.max_document_tokens
        room, needed = context - _fixed_length(self._pair), tokens_needed(context, truncate)
        instruction = self._recipe.prompt if command.instruction is None else command.instruction
        query = self._read(instruction + command.query, needed)
        for number, text in enumerate(command.documents):
            document, what = (
                self._read(text, min(needed, limit or needed))[:limit],
                text_name(command, number),
            )
            if len(query) + len(document) > room and (truncate is False or room < 2):
                raise too_long(
                    f"{what}, with the query,", len(query) + len(document) + context - room, context
                )
            windows = pair_windows(len(query), len(document), room, truncate)
            yield (
                self._fill(self._pair, [query[first], document[second]], what) for first, second in windows
            )

    def _read(self, text: str, needed: int) -> list[int]:
        """The tokens of a text, or of a start of it that has more than are needed."""
        tokens: list[int] = []
        for run in self._runs(text, min(CHARACTERS_PER_TOKEN * needed, WINDOW)):
            tokens += run
            if len(tokens) > needed:
                break
        return tokens

    def packed_tokens(self, prompt: Prompt, thinking: Thinking) -> "array[int]":
        if isinstance(prompt, Chat | Infill):
            raise RequestError("this model has no chat template: send a text, not messages")
        if not isinstance(prompt, RawText):
            return array("i", self._checked(prompt.tokens))
        tokens = array("i", self._opening if prompt.add_special_tokens else [])
        for run in self._runs(prompt.text, WINDOW):
            tokens.extend(run)
        tokens.extend(self._closing if prompt.add_special_tokens else [])
        return tokens

    def detokenize(self, tokens: list[int]) -> str:
        return self._tokenizer.decode_batch([self._checked(tokens)], skip_special_tokens=False)[0]

    def _runs(self, text: str, size: int) -> Iterator[list[int]]:
        return token_runs(self._tokenizer, text.lower() if self._recipe.lowercase else text, size)

    def _given(self, tokens: list[int], what: str, context: int) -> list[int]:
        """A client's own ids, without the special tokens around them."""
        if not tokens:
            raise RequestError(f"{what} is empty")
        if not self._is_own(tokens, context):
            raise RequestError(
                f"{what} is a list of token ids that this model's tokenizer did not make. Send text: in "
                "LangChain, with OpenAIEmbeddings(check_embedding_ctx_length=False)"
            )
        return tokens[len(self._opening) : len(tokens) - len(self._closing)]

    def _is_own(self, tokens: list[int], context: int) -> bool:
        """Whether the ids come from this tokenizer. Another's would silently give a meaningless vector.

        Its own ids have its special tokens around them, and survive being decoded and encoded again.
        """
        start, end = len(self._opening), len(tokens) - len(self._closing)
        if start > end or (tokens[:start], tokens[end:]) != (self._opening, self._closing):
            return False
        # With no such tokens, a short list of any ids would pass.
        if not (self._opening or self._closing) or not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            return False
        inner = tokens[start:end][:context]
        lost = Counter(inner) - Counter(self._read(self.detokenize(inner), 2 * context))
        # Decoding loses some spacing, above all next to a special token such as the unknown one.
        return lost.total() <= len(inner) // 20 + 2 * sum(token in self._special for token in inner)

    def _frame(self, first: str, second: str | None = None) -> list[_FramePiece]:
        """Learn from an example what the tokenizer puts around a text, so a query is tokenized only once."""
        example = self._tokenizer.encode(first, second)
        columns = zip(example.sequence_ids, example.type_ids, example.ids, strict=True)
        return [
            _FramePiece(text, [token for *_, token in run] if text is None else [], segment)
            for (text, segment), run in groupby(columns, key=lambda column: column[:2])
        ]

    def _fill(self, frame: list[_FramePiece], texts: list[list[int]], what: str, unpooled: int = 0) -> Row:
        runs = [part.tokens if part.text is None else texts[part.text] for part in frame]
        tokens = self._checked([token for run in runs for token in run])
        if len(tokens) <= unpooled:
            raise RequestError(f"{what} is empty")
        segments = np.repeat(np.array([part.segment for part in frame], np.int8), [len(run) for run in runs])
        return Row(np.array(tokens, np.int32), segments, unpooled)

    def _checked(self, tokens: list[int]) -> list[int]:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocabulary:
                raise RequestError(f"token {token} is not in this model's vocabulary of {self._vocabulary}")
        return tokens


def _fixed_length(frame: list[_FramePiece]) -> int:
    return sum(len(part.tokens) for part in frame)
