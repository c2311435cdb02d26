"""Text to token ids. Safe on many threads, and holds the GIL only briefly.

No token spans a control token, so a prompt is cut before each one and the ids of each segment are
remembered: the next turn of a conversation tokenizes only what is new.
"""

import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from sys import getsizeof

from tokenizers import AddedToken, Tokenizer, normalizers

from ....protocol.cancellation import raise_if_cancelled
from ....protocol.errors import context_overflow
from ....protocol.lru_cache import LruCache
from .escape import BREAK, Escaper, any_of, keep_breaks, unescaping_normalizers
from .vocabulary import Vocabulary
from .windows import WINDOW, token_runs

_REMEMBERED_BYTES = 32 << 20
_ENTRY_BYTES = 200  # what the cache itself takes for each segment
_LONGEST_REMEMBERED = 2 << 20  # characters. A longer text would push out every other conversation


class PromptEncoder:
    """Takes over the tokenizer, which from then on reads escaped text."""

    def __init__(
        self, tokenizer: Tokenizer, vocabulary: Vocabulary, escaper: Escaper, opening: Iterable[int] = ()
    ) -> None:
        self._tokenizer, self._vocabulary, self._escaper = tokenizer, vocabulary, escaper
        self.opening = array("i", opening)  # what the model expects before a text
        added = tokenizer.get_added_tokens_decoder()
        controls = [added[token] for token in vocabulary.control_ids]
        # A control token that is looked for after normalizing would be found in escaped text too.
        tokenizer.add_tokens(
            [
                AddedToken(
                    token.content,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    special=token.special,
                    normalized=False,
                )
                for token in controls
                if token.normalized
            ]
        )
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([*unescaping_normalizers(), *own])
        self._control = re.compile(any_of(vocabulary.controls))
        self._eats_space_before = {token.content for token in controls if token.lstrip}
        self._remembered: LruCache[str, array[int]] = LruCache(_REMEMBERED_BYTES)

    def rendered(self, text: str) -> "array[int]":
        """The ids of a template's output, in which the request's own text is escaped."""
        tokens = array("i")
        for segments in _batches(self._segments(text)):
            raise_if_cancelled()
            known = {each: ids for each in segments if (ids := self._remembered.get(each)) is not None}
            new = [segment for segment in dict.fromkeys(segments) if segment not in known]
            for segment, ids in zip(new, self._encode(new), strict=True):
                known[segment] = array("i", self._without_forgeries(segment, ids))
                if len(text) <= _LONGEST_REMEMBERED:
                    size = getsizeof(segment) + getsizeof(known[segment]) + _ENTRY_BYTES
                    self._remembered.put(segment, known[segment], size)
            for segment in segments:
                tokens += known[segment]
        return tokens

    def raw(self, text: str, add_special_tokens: bool) -> "array[int]":
        """Control tokens in the text count as tokens. The model continues the text, so no EOS closes it."""
        tokens = self.rendered(keep_breaks(text))
        if add_special_tokens and tokens[: len(self.opening)] != self.opening:
            tokens[:0] = self.opening
        return tokens

    def exact(self, data: bytes) -> list[int]:
        """Text tokens that decode to exactly these bytes in the middle of a reply."""
        text = self._escaper.text(data.decode(errors="replace"))
        table, controls = self._vocabulary.bytes, self._vocabulary.control_ids
        # A SentencePiece tokenizer adds a space at the start. A newline put in front takes that space.
        for lead in ("", "\n"):
            tokens = list(chain.from_iterable(token_runs(self._tokenizer, lead + text)))
            start, size = len(tokens), 0
            while start and size < len(data):
                start -= 1
                size += len(table[tokens[start]])
            tokens = tokens[start:]
            if b"".join([table[token] for token in tokens]) == data and controls.isdisjoint(tokens):
                return tokens
        return self._vocabulary.spell(data)

    def refuse_oversized(self, text: str, context: int | None) -> None:
        """Refuses a suspiciously long text without tokenizing all of it."""
        if context and len(text) >= max(6 * context, 4 * WINDOW) and (excess := self._excess(text, context)):
            end, count = excess
            raise context_overflow(count * len(text) // end, context)

    def head(self, text: str, tokens: int) -> str:
        """A start of the text that has over this many tokens, or all of it."""
        return text[: excess[0]] if (excess := self._excess(text, tokens)) else text

    def _excess(self, text: str, limit: int) -> tuple[int, int] | None:
        """The characters and tokens in a start of the text that is surely over the limit."""
        count = 0
        for start in range(0, len(text), WINDOW):
            piece = text[start : start + WINDOW]
            count += sum(map(len, token_runs(self._tokenizer, piece)))
            if count > 1.05 * limit + 64:  # slicing adds a few tokens
                return start + len(piece), count
        return None

    def _segments(self, text: str) -> Iterator[str]:
        start = 0
        for match in self._control.finditer(text):
            cut = match.start()
            if match[0] in self._eats_space_before:
                cut = start + len(text[start:cut].rstrip())
            if start < cut:
                yield text[start:cut]
            start = cut
        if start < len(text):
            yield text[start:]

    def _encode(self, segments: list[str]) -> list[Iterable[int]]:
        if len(segments) <= 1:
            return [chain.from_iterable(token_runs(self._tokenizer, segment)) for segment in segments]
        encodings = self._tokenizer.encode_batch_fast(segments, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _without_forgeries(self, segment: str, tokens: Iterable[int]) -> Iterable[int]:
        """Some vocabularies can also reach a control token by ordinary merges."""
        if BREAK not in segment:
            return tokens
        vocabulary = self._vocabulary
        first_of_text = 1 if self._control.match(segment.lstrip()) else 0
        return chain.from_iterable(
            vocabulary.spell(vocabulary.bytes[token])
            if at >= first_of_text and token in vocabulary.control_ids
            else (token,)
            for at, token in enumerate(tokens)
        )


def _batches(segments: Iterable[str]) -> Iterator[list[str]]:
    """Short segments share a call of the tokenizer. One longer than a window is alone."""
    batch: list[str] = []
    size = 0
    for segment in segments:
        if size + len(segment) > WINDOW:
            yield batch
            batch, size = [], 0
        batch.append(segment)
        size += len(segment)
    yield batch
