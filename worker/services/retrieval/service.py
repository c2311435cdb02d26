"""The worker of an embedder or a reranker.

A step takes about `_STEP_SECONDS`. It runs short rows of all requests, and one slice of at most one long row.
The memory of every pass is counted against the budget before it starts.
"""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx

from ....protocol.commands import Cancel, Command, Detokenize, Embed, Load, Rerank, SetBudget, Tokenize
from ....protocol.errors import RequestError
from ....protocol.events import ModelInfo, RequestEvent, Stats
from ...model.device import set_limits
from ...runtime.background import Background, Lane
from ...runtime.link import Link, failure
from ...text.prompt.queries import answer_query
from .batching import Backlog, QueuedRow, group
from .inputs import Row
from .job import RetrievalJob
from .model import Outputs, RetrievalModel

_STEP_SECONDS = 0.2
_MIN_STEP_TOKENS, _MAX_STEP_TOKENS = 256, 16384
_MIN_CONTEXT = 8  # room for the tokenizer's frame and a few words
_BUFFER_CACHE_BYTES = 256 << 20
_BULK_CHARACTERS = 256 << 10  # up to a tenth of a second of tokenizing


class _LongPass(NamedTuple):
    queued: QueuedRow
    work: Iterator[Outputs | None]


class RetrievalService:
    def __init__(self, load: Load, link: Link) -> None:
        self.events: list[RequestEvent] = []
        self._load, self._model = load, RetrievalModel(load)
        self._row_bytes = self._model.backbone.row_bytes
        self._background = Background(link, self._fail)
        self._jobs: dict[int, RetrievalJob] = {}
        self._backlog = Backlog()
        self._long: _LongPass | None = None
        self._step_tokens = _MIN_STEP_TOKENS
        self._computed_tokens = 0
        assert load.memory_budget
        ceiling = load.memory_ceiling or load.memory_budget
        self._set_budget(load.memory_budget, ceiling)
        if self._budget_for(_MIN_CONTEXT) > ceiling:
            raise ValueError(
                f"the weights take {self._model.weight_bytes:,} bytes, "
                f"which leaves no room in a memory budget of {ceiling:,}"
            )
        self.info = ModelInfo(
            load.kind,
            self._context,
            self._model.weight_bytes,
            min_budget=self._budget_for(_MIN_CONTEXT),
            max_budget=self._budget_for(self._model.max_length),
        )

    def handle(self, command: Command) -> None:
        match command:
            case Embed() | Rerank() if isinstance(command, Embed) == (self.info.kind == "embed"):
                try:
                    self._tokenize(RetrievalJob(command, self._model, self._context), _lane(command))
                except RequestError as error:
                    self._fail(command.id, error)
            case Tokenize() | Detokenize():
                answer_query(command, self._model.inputs, self._background, self.events.append)
            case Cancel():
                self._drop(command.id)
            case SetBudget():
                self._set_budget(command.memory_budget, command.memory_ceiling)
            case _ if not isinstance(command, Load):
                self._fail(command.id, RequestError(f"this model can only {self.info.kind}"))

    def step(self) -> bool:
        if self._long is None and not self._backlog:
            return False
        if self._row_bytes(self._longest_due()) > self._room:
            return False  # until the pool grants what `stats` asks for
        self._run_short_rows()  # first, so that between two long rows they have all the memory
        self._advance_long_row()
        return True

    def stats(self) -> Stats:
        needed = self._budget_for(self._longest_due())
        return Stats(
            self._budget,
            self._context,
            memory_used=self._model.weight_bytes + self._held_bytes(),
            peak_memory=mx.get_peak_memory(),
            live_bytes=self._held_bytes(),
            running=len(self._jobs),
            waiting=len(self._background),
            memory_needed=needed,
            memory_wanted=needed,
            computed_tokens=self._computed_tokens,
        )

    def close(self) -> None:
        self._background.close()

    def _tokenize(self, job: RetrievalJob, lane: Lane) -> None:
        """After each turn the job goes to the back of its lane, so none waits for the whole of another."""

        def after_turn(done: bool) -> None:
            if done:
                self._enqueue(job)
            else:
                self._tokenize(job, lane)

        self._background.run(job.command.id, job.tokenize_more, after_turn, lane)

    def _enqueue(self, job: RetrievalJob) -> None:
        """Nothing is computed until every text has been read, so a bad one wastes no pass."""
        self._jobs[job.command.id] = job
        self._backlog.add(job.command.id, (len(row.tokens) for row in job.rows))
        self._answer_if_computed(job)

    def _run_short_rows(self) -> None:
        room = self._room - self._held_bytes()
        longest = min(self._step_tokens, self._longest_row(room))
        queued_rows = self._backlog.take_short(self._step_tokens, longest)
        started = time.perf_counter()
        for batch in group(queued_rows, lambda width: room // self._row_bytes(width)):
            if batch := [queued for queued in batch if queued.request in self._jobs]:
                self._record(batch, self._model.run([self._row(queued) for queued in batch]))
        tokens = sum(queued.length for queued in queued_rows)
        self._computed_tokens += tokens
        if tokens >= self._step_tokens:
            pace = int(tokens * _STEP_SECONDS / (time.perf_counter() - started))
            self._step_tokens = max(_MIN_STEP_TOKENS, min(pace, 2 * self._step_tokens, _MAX_STEP_TOKENS))

    def _advance_long_row(self) -> None:
        # Taking short rows may have brought a longer row to the front of its request.
        fits = self._row_bytes(self._longest_due()) <= self._room
        if self._long is None and fits and (queued := self._backlog.take_long(self._step_tokens)):
            self._long = _LongPass(queued, self._model.run_sliced([self._row(queued)], self._step_tokens))
        if self._long is None:
            return
        self._computed_tokens += self._step_tokens
        if (outputs := next(self._long.work)) is not None:
            queued, self._long = self._long.queued, None
            self._record([queued], outputs)

    def _record(self, queued_rows: list[QueuedRow], outputs: Outputs) -> None:
        for queued, output in zip(queued_rows, outputs, strict=True):
            if job := self._jobs.get(queued.request):
                try:
                    job.record(queued.position, output)
                    self._answer_if_computed(job)
                except RequestError as error:
                    self._fail(queued.request, error)

    def _answer_if_computed(self, job: RetrievalJob) -> None:
        if job.computed:
            self.events.append(job.answer())
            self._drop(job.command.id)

    def _drop(self, request: int) -> None:
        self._jobs.pop(request, None)
        self._backlog.remove(request)
        self._background.cancel(request)
        if self._long and self._long.queued.request == request:
            self._long = None

    def _fail(self, request: int, error: Exception) -> None:
        self._drop(request)
        self.events.append(failure(request, error))

    def _set_budget(self, budget: int, ceiling: int) -> None:
        self._budget, self._room = budget, self._room_in(budget)
        self._context = self._longest_row(self._room_in(ceiling))
        if self._long and self._held_bytes() > self._room:
            self._backlog.put_back(self._long.queued)
            self._long = None
        set_limits(budget, max(0, budget - self._model.weight_bytes - self._room), self._load.wire_memory)
        mx.clear_cache()

    def _room_in(self, budget: int) -> int:
        """What is left for rows, after the weights and MLX's spare buffers."""
        spare = max(0, budget - self._model.weight_bytes)
        return spare - min(spare // 8, _BUFFER_CACHE_BYTES)

    def _budget_for(self, length: int) -> int:
        """The least budget that holds a row of this length."""
        room = self._row_bytes(length)
        return bisect_left(range(self._model.weight_bytes + 2 * room + 1), room, key=self._room_in)

    def _longest_due(self) -> int:
        return max(self._backlog.longest_next(), self._long.queued.length if self._long else 0)

    def _longest_row(self, room: int) -> int:
        fitting = bisect_right(range(1, self._model.max_length + 1), room, key=self._row_bytes)
        return max(_MIN_CONTEXT, fitting)

    def _held_bytes(self) -> int:
        return self._row_bytes(self._long.queued.length) if self._long else 0

    def _row(self, queued: QueuedRow) -> Row:
        return self._jobs[queued.request].rows[queued.position]


def _lane(command: Embed | Rerank) -> Lane:
    """A turn cannot end inside a text, so requests that may hold a huge one keep to threads of their own."""
    if isinstance(command, Embed):
        texts = command.inputs
    else:
        texts = [command.instruction or "", command.query, *command.documents]
    return Lane.BULK if sum(map(len, texts)) > _BULK_CHARACTERS else Lane.TEXT
