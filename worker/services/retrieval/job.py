"""One request for vectors or scores, from its texts to its answer."""

import numpy as np

from ....protocol.commands import Embed, Rerank
from ....protocol.errors import not_finite
from ....protocol.events import Embedded, Ranked
from .inputs import Row
from .model import Outputs, RetrievalModel

_ROWS_AT_A_TIME = 128  # then the tokenizer's thread goes to the next request


class RetrievalJob:
    def __init__(self, command: Embed | Rerank, context: int) -> None:
        self.command = command
        self.rows: list[Row] = []
        self._size = len(command.inputs if isinstance(command, Embed) else command.documents)
        self._context = context
        self._query: list[int] | None = None
        self._outputs: dict[int, Outputs] = {}

    @property
    def tokenized(self) -> bool:
        return len(self.rows) == self._size

    @property
    def computed(self) -> bool:
        return len(self._outputs) == self._size

    def next_rows(self, model: RetrievalModel) -> list[Row]:
        """Tokenize a few more texts. Runs on a background thread."""
        turn = range(len(self.rows), min(len(self.rows) + _ROWS_AT_A_TIME, self._size))
        return [self._row(model, position) for position in turn]

    def record(self, position: int, output: Outputs) -> None:
        if not np.isfinite(output).all():
            raise not_finite(f"the model's output for {self._name(position)}")
        self._outputs[position] = output

    def answer(self, normalize: bool) -> Embedded | Ranked:
        command = self.command
        outputs = [self._outputs[position] for position in range(self._size)]
        tokens = sum(len(row.tokens) for row in self.rows)
        if isinstance(command, Rerank):
            return Ranked(command.id, *np.reshape(outputs, (-1, 2)).T.tolist(), prompt_tokens=tokens)
        if command.dimensions:
            outputs = [output[: command.dimensions] for output in outputs]
            if normalize:
                outputs = [output / max(float(np.linalg.norm(output)), 1e-12) for output in outputs]
        return Embedded(command.id, [output.astype("<f4").tobytes() for output in outputs], tokens)

    def _row(self, model: RetrievalModel, position: int) -> Row:
        command, inputs, context, name = self.command, model.inputs, self._context, self._name(position)
        if isinstance(command, Embed):
            return inputs.single(command.inputs[position], name, context, command.truncate)
        instruction = inputs.prompt if command.instruction is None else command.instruction
        document, limit = command.documents[position], command.max_document_tokens
        if model.pair_prompt:
            return model.pair_prompt.row(
                instruction, command.query, document, name, context, command.truncate, limit
            )
        if self._query is None:
            self._query = inputs.read(instruction + command.query, context)
        return inputs.pair(
            self._query, inputs.read(document, context)[:limit], name, context, command.truncate
        )

    def _name(self, position: int) -> str:
        return f"{'input' if isinstance(self.command, Embed) else 'document'} {position}"
