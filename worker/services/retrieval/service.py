"""The worker of an embedder or a reranker.

A step takes about `_STEP_SECONDS`. It runs short rows of all requests, and one slice of at most one long row.
The memory of every pass is counted against the budget before it starts.
"""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from ....protocol.commands import (
    Cancel,
    Command,
    Detokenize,
    Embed,
    Generate,
    Load,
    Rerank,
    SetBudget,
    Tokenize,
)
from ....protocol.errors import RequestError
from ....protocol.events import ModelInfo, RequestEvent, Stats
from ...model.device import set_limits
from ...runtime.background import Background
from ...runtime.link import Link, failure
from ...text.prompt.queries import answer_query
from .backbone import Sliced
from .batching import Backlog, QueuedRow, group
from .inputs import Row
from .job import RetrievalJob
from .model import Outputs, RetrievalModel, advance
from .recipe import read_recipe

_STEP_SECONDS = 0.2
_MIN_STEP_TOKENS, _MAX_STEP_TOKENS = 256, 16384
_MIN_CONTEXT = 8  # room for the tokenizer's frame and a few words
_UNDECLARED_CONTEXT = 512
_BUFFER_CACHE_BYTES = 256 << 20


class _LongPass(NamedTuple):
    queued: QueuedRow
    work: Sliced[Outputs]


class RetrievalService:
    def __init__(self, load: Load, link: Link) -> None:
        recipe = read_recipe(Path(load.folder))
        self.events: list[RequestEvent] = []
        self._load = load
        self._model = RetrievalModel(recipe, load)
        self._row_bytes = self._model.backbone.row_bytes
        positions = recipe.context or _UNDECLARED_CONTEXT
        self._max_length = min(positions, load.context or positions)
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
            max_budget=self._budget_for(self._max_length),
        )

    def handle(self, command: Command) -> None:
        match command:
            case Embed() | Rerank() | Generate():
                self._guarded(command.id, partial(self._open, command))
            case Tokenize() | Detokenize():
                answer_query(command, self._model.inputs, self._background, self.events.append)
            case Cancel():
                self._drop(command.id)
            case SetBudget():
                self._set_budget(command.memory_budget, command.memory_ceiling)

    def step(self) -> bool:
        if self._long is None and not self._backlog:
            return False
        if self._row_bytes(self._longest_due()) > self._room:
            return False  # until the pool grants what `stats` asks for
        self._run_short_rows()  # first, so that between two long rows they have all the memory
        self._advance_long_row()
        return True

    def stats(self) -> Stats:
        waiting = sum(request in self._background for request in self._jobs)
        needed = self._budget_for(self._longest_due())
        return Stats(
            self._budget,
            self._context,
            memory_used=self._model.weight_bytes + self._held_bytes(),
            peak_memory=mx.get_peak_memory(),
            live_bytes=self._held_bytes(),
            running=len(self._jobs) - waiting,
            waiting=waiting,
            memory_needed=needed,
            memory_wanted=needed,
            computed_tokens=self._computed_tokens,
        )

    def close(self) -> None:
        self._background.close()

    def _open(self, command: Embed | Rerank | Generate) -> None:
        if isinstance(command, Generate) or isinstance(command, Embed) != (self.info.kind == "embed"):
            raise RequestError(f"this model can only {self.info.kind}")
        most = self._model.dimensions
        if (
            isinstance(command, Embed)
            and command.dimensions is not None
            and not 0 < command.dimensions <= most
        ):
            raise RequestError(f"dimensions must be between 1 and {most} for this model")
        job = self._jobs[command.id] = RetrievalJob(command, self._model, self._max_length, self._context)
        self._gather(job)

    def _gather(self, job: RetrievalJob) -> None:
        """Nothing is computed until every text has been read, so a bad one wastes no pass."""
        if not job.tokenized:
            self._background.run(job.command.id, job.tokenize_more, lambda _: self._gather(job))
        elif job.rows:
            self._backlog.add(job.command.id, (len(row.tokens) for row in job.rows))
        else:
            self._finish(job)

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
        if (outputs := advance(self._long.work)) is not None:
            queued, self._long = self._long.queued, None
            self._record([queued], outputs)

    def _record(self, queued_rows: list[QueuedRow], outputs: Outputs) -> None:
        for queued, output in zip(queued_rows, outputs, strict=True):
            if job := self._jobs.get(queued.request):
                self._guarded(queued.request, partial(job.record, queued.position, output))
                if job.computed:
                    self._finish(job)

    def _finish(self, job: RetrievalJob) -> None:
        self.events.append(job.answer())
        self._drop(job.command.id)

    def _drop(self, request: int) -> None:
        self._jobs.pop(request, None)
        self._backlog.remove(request)
        self._background.cancel(request)
        if self._long and self._long.queued.request == request:
            self._long = None

    def _guarded(self, request: int, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._fail(request, error)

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
        fitting = bisect_right(range(1, self._max_length + 1), room, key=self._row_bytes)
        return max(_MIN_CONTEXT, fitting)

    def _held_bytes(self) -> int:
        return self._row_bytes(self._long.queued.length) if self._long else 0

    def _row(self, queued: QueuedRow) -> Row:
        return self._jobs[queued.request].rows[queued.position]
