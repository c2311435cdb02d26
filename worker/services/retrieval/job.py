"""One request for vectors or scores, from its texts to its answer."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np

from ....protocol.commands import Embed, Rerank
from ....protocol.errors import Fault, RequestError, not_finite
from ....protocol.events import Embedded, Ranked
from .inputs import (
    CHARACTERS_PER_TOKEN,
    MAX_WINDOWED_CHARACTERS,
    MAX_WINDOWED_TOKENS,
    Row,
    tokens_needed,
    too_long,
)
from .model import Outputs, RetrievalModel

_ROWS_AT_A_TIME = 128  # then the tokenizer's thread goes to the next request
_TOO_MANY_WINDOWS = (
    f"the request is too long: it has over {MAX_WINDOWED_TOKENS} tokens or {MAX_WINDOWED_CHARACTERS} "
    "characters past the first window of each text. Send less at once, or set truncate to true."
)


class RetrievalJob:
    """A text has one row for each of its windows."""

    def __init__(self, command: Embed | Rerank, model: RetrievalModel, length: int, context: int) -> None:
        """`length` is the model's own, and `context` as much of it as the memory budget holds."""
        self.command, self._model = command, model
        self.rows: list[Row] = []
        self._first_rows: list[int] = []  # of each text
        self._outputs: dict[int, Outputs] = {}
        self._unread = self._read(length if command.truncate is None else context, context)
        self.tokenized = False

    @property
    def computed(self) -> bool:
        return len(self._outputs) == len(self.rows)

    def tokenize_more(self) -> None:
        """Runs on a background thread."""
        rows = len(self.rows)
        for row in islice(self._unread, _ROWS_AT_A_TIME):
            self.rows.append(row)
        self.tokenized = len(self.rows) < rows + _ROWS_AT_A_TIME

    def record(self, position: int, output: Outputs) -> None:
        if not np.isfinite(output).all():
            name = self._name(bisect_right(self._first_rows, position) - 1)
            raise not_finite(f"the model's output for {name}")
        self._outputs[position] = output

    def answer(self) -> Embedded | Ranked:
        command, tokens = self.command, sum(len(row.tokens) for row in self.rows)
        texts = [range(*bounds) for bounds in pairwise([*self._first_rows, len(self.rows)])]
        if isinstance(command, Rerank):
            return Ranked(
                command.id, [max(self._outputs[at].item() for at in text) for text in texts], tokens
            )
        return Embedded(command.id, [self._vector(text, command.dimensions) for text in texts], tokens)

    def _vector(self, windows: range, dimensions: int | None) -> bytes:
        weights = [self.rows[at].weight for at in windows]
        vector = np.average([self._outputs[at] for at in windows], 0, weights)[:dimensions]
        if self._model.normalizes and (dimensions or len(windows) > 1):
            vector /= max(float(np.linalg.norm(vector)), 1e-12)
        return vector.astype("<f4").tobytes()

    def _read(self, length: int, context: int) -> Iterator[Row]:
        command, windowed_tokens = self.command, 0
        if isinstance(command, Embed):
            texts = command.inputs
        else:
            texts = [command.query, *([] if command.max_document_tokens else command.documents)]
        characters = sum(max(0, len(text) - CHARACTERS_PER_TOKEN * length) for text in texts)
        if command.truncate is None and characters > MAX_WINDOWED_CHARACTERS:
            raise RequestError(_TOO_MANY_WINDOWS, Fault.CONTEXT_OVERFLOW)
        for number, rows in enumerate(self._texts(length)):
            self._first_rows.append(len(self.rows))
            for index, row in enumerate(rows):
                if len(row.tokens) > context:
                    raise too_long(f"{self._name(number)}, for this memory budget,", len(row.tokens), context)
                windowed_tokens += len(row.tokens) if index else 0
                if windowed_tokens > MAX_WINDOWED_TOKENS:
                    raise RequestError(_TOO_MANY_WINDOWS, Fault.CONTEXT_OVERFLOW)
                yield row

    def _texts(self, length: int) -> Iterator[Iterator[Row]]:
        command, inputs, truncate = self.command, self._model.inputs, self.command.truncate
        if isinstance(command, Embed):
            for number, item in enumerate(command.inputs):
                yield inputs.single(item, self._name(number), length, truncate)
            return
        instruction = inputs.prompt if command.instruction is None else command.instruction
        prompt, limit = self._model.pair_prompt, command.max_document_tokens
        needed = tokens_needed(length, truncate)
        query = [] if prompt else inputs.read(instruction + command.query, needed)
        for number, document in enumerate(command.documents):
            name = self._name(number)
            if prompt:
                yield prompt.rows(instruction, command.query, document, name, length, truncate, limit)
            else:
                tokens = inputs.read(document, min(needed, limit or needed))[:limit]
                yield inputs.pair(query, tokens, name, length, truncate)

    def _name(self, number: int) -> str:
        return f"{'input' if isinstance(self.command, Embed) else 'document'} {number}"
