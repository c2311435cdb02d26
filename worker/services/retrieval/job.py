"""One request for vectors or scores, from its texts to its answer."""

import time
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from ....protocol.commands import Embed, Rerank
from ....protocol.errors import Fault, RequestError, not_finite
from ....protocol.events import Embedded, Ranked
from .inputs import CHARACTERS_PER_TOKEN, MAX_WINDOWED_TOKENS, Row, text_name, too_long
from .model import Outputs, RetrievalModel

_TURN_SECONDS = 0.05  # of tokenizing, which gives about as many tokens as the largest step computes
_MAX_WINDOWED_CHARACTERS = 4_000_000  # prose reaches this limit first, which is checked with no tokenizing
_TOO_MANY_WINDOWS = (
    f"the request is too long: it has over {MAX_WINDOWED_TOKENS} tokens or {_MAX_WINDOWED_CHARACTERS} "
    "characters past the first window of each text. Send less at once, or set truncate to true."
)


class RetrievalJob:
    """A text has one row for each of its windows."""

    def __init__(self, command: Embed | Rerank, model: RetrievalModel, context: int) -> None:
        """`context` is as much of the model's length as the memory budget holds."""
        self.command, self._model = command, model
        dimensions = command.dimensions if isinstance(command, Embed) else None
        if dimensions is not None and not 0 < dimensions <= model.dimensions:
            raise RequestError(f"dimensions must be between 1 and {model.dimensions} for this model")
        self.rows: list[Row] = []
        self._unread = self._read(model.max_length if command.truncate is None else context, context)
        self._outputs: dict[int, Outputs] = {}

    @property
    def computed(self) -> bool:
        return len(self._outputs) == len(self.rows)

    def tokenize_more(self) -> bool:
        """Takes one turn on a background thread. Returns whether every text has been read."""
        deadline = time.perf_counter() + _TURN_SECONDS
        for row in self._unread:
            self.rows.append(row)
            if time.perf_counter() > deadline:
                return False
        return True

    def record(self, position: int, output: Outputs) -> None:
        if not np.isfinite(output).all():
            raise not_finite(f"the model's output for {text_name(self.command, self.rows[position].text)}")
        self._outputs[position] = output

    def answer(self) -> Embedded | Ranked:
        command, tokens = self.command, sum(len(row.tokens) for row in self.rows)
        texts = [
            list(windows) for _, windows in groupby(range(len(self.rows)), lambda at: self.rows[at].text)
        ]
        if isinstance(command, Rerank):
            scores = [max(self._outputs[at].item() for at in windows) for windows in texts]
            return Ranked(command.id, scores, tokens)
        return Embedded(command.id, [self._vector(windows, command.dimensions) for windows in texts], tokens)

    def _vector(self, windows: list[int], dimensions: int | None) -> bytes:
        weights = [self.rows[at].weight for at in windows]
        vector = np.average([self._outputs[at] for at in windows], 0, weights)[:dimensions]
        if self._model.head.normalizes and (dimensions or len(windows) > 1):
            vector /= max(float(np.linalg.norm(vector)), 1e-12)
        return vector.astype("<f4").tobytes()

    def _read(self, length: int, context: int) -> Iterator[Row]:
        command, single, windowed_tokens = self.command, self._model.inputs.single, 0
        if isinstance(command, Embed):
            texts = command.inputs
            by_text = (
                single(text, text_name(command, at), length, command.truncate)
                for at, text in enumerate(texts)
            )
        else:
            texts = [command.query, *([] if command.max_document_tokens else command.documents)]
            by_text = self._model.pairs.pair_rows(command, length)
        characters = sum(max(0, len(text) - CHARACTERS_PER_TOKEN * length) for text in texts)
        if command.truncate is None and characters > _MAX_WINDOWED_CHARACTERS:
            raise RequestError(_TOO_MANY_WINDOWS, Fault.CONTEXT_OVERFLOW)
        for number, rows in enumerate(by_text):
            for index, row in enumerate(rows):
                if len(row.tokens) > context:
                    raise too_long(
                        f"{text_name(command, number)}, for this memory budget,", len(row.tokens), context
                    )
                windowed_tokens += len(row.tokens) if index else 0
                if windowed_tokens > MAX_WINDOWED_TOKENS:
                    raise RequestError(_TOO_MANY_WINDOWS, Fault.CONTEXT_OVERFLOW)
                yield row._replace(text=number)
