"""One request for vectors or scores, from its texts to its answer."""

import numpy as np

from ...protocol.commands import Embed, Rerank
from ...protocol.errors import Fault, RequestError
from ...protocol.events import Embedded, Ranked
from .inputs import Inputs, Row
from .model import Outputs

_ROWS_PER_TURN = 128  # then the tokenizer's thread goes to the next request


class Job:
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

    def next_rows(self, inputs: Inputs) -> list[Row]:
        """Tokenize a few more texts. Runs on a background thread."""
        command, context = self.command, self._context
        turn = range(len(self.rows), min(len(self.rows) + _ROWS_PER_TURN, self._size))
        if isinstance(command, Embed):
            return [inputs.single(command.inputs[i], self._name(i), context, command.truncate) for i in turn]
        if self._query is None:
            self._query = inputs.read(command.query, context, prompted=True)
        query = self._query
        return [
            inputs.pair(query, command.documents[i], self._name(i), context, command.truncate) for i in turn
        ]

    def record(self, position: int, output: Outputs) -> None:
        if not np.isfinite(output).all():
            raise RequestError(f"the model's output for {self._name(position)} is not finite", Fault.INTERNAL)
        self._outputs[position] = output

    def answer(self, normalize: bool) -> Embedded | Ranked:
        command = self.command
        outputs = [self._outputs[position] for position in range(self._size)]
        tokens = sum(len(row.tokens) for row in self.rows)
        if isinstance(command, Rerank):
            return Ranked(command.id, [output.item() for output in outputs], tokens)
        if command.dimensions:
            outputs = [output[: command.dimensions] for output in outputs]
            if normalize:
                outputs = [output / max(float(np.linalg.norm(output)), 1e-12) for output in outputs]
        return Embedded(command.id, [output.astype("<f4").tobytes() for output in outputs], tokens)

    def _name(self, position: int) -> str:
        return f"{'input' if isinstance(self.command, Embed) else 'document'} {position}"
