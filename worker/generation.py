"""A text model's worker: turns commands into rows for the engine, doing the slow parts off its loop."""

from pathlib import Path

import mlx.core as mx

from ..protocol.commands import Cancel, Command, Detokenize, Generate, Load, SetBudget, Tokenize
from ..protocol.errors import RequestError
from ..protocol.events import Accepted, ModelInfo, Stats
from ..protocol.generation import Generation
from .background import Background
from .cache.disk import DiskTier
from .cache.index import Index
from .cache.prefix import PrefixCache
from .engine.budget import Budget
from .engine.engine import Engine
from .engine.row import Row
from .frontend import Frontend
from .link import Link, failure
from .model import loading
from .prompt.queries import answer_query
from .sampling.settings import RowSampling, model_defaults
from .speculation.lookup import Lookup
from .speculation.prediction import PredictedText, Prediction

_NEAR_THE_END = 32  # tokens


class GenerationService:
    def __init__(self, load: Load, link: Link) -> None:
        folder = Path(load.folder)
        self._model = model = loading.load(load)
        self._own_context = min(model.context, load.context or model.context)
        assert load.memory_budget
        budget = Budget(load.memory_budget, model.footprint)
        ceiling = Budget(load.memory_ceiling or load.memory_budget, model.footprint)
        ceiling.check_usable()
        self._context = ceiling.context(self._own_context)
        self._frontend = frontend = Frontend(
            folder,
            model.network.logits_width,
            trust_remote_code=load.trust_remote_code,
            chat_template=load.chat_template,
        )
        self._defaults = model_defaults(folder)
        disk = (
            DiskTier(load.disk_cache, model.identity, folder)
            if load.disk_cache and load.prefix_cache
            else None
        )
        self.prefixes = PrefixCache(Index(model.footprint.needs_snapshots), disk, link)
        self.engine = Engine(model, load, budget, self.prefixes)
        self.events = self.engine.events
        self._background = Background(link, self._fail)
        self.info = ModelInfo(
            "generate",
            self._context,
            model.footprint.weight_bytes,
            frontend.supports_tools,
            frontend.supports_thinking,
            frontend.template,
            tuple(drafter.name for drafter in self.engine.speculator.drafters),
            min_budget=budget.total_for_context(),
            max_budget=budget.total_for_context(self._own_context),
            format=frontend.format,
        )
        mx.reset_peak_memory()

    def handle(self, command: Command) -> None:
        match command:
            case Generate(id, generation, accepted_context):
                context = accepted_context or min(self._context, generation.context or self._context)
                self._background.run(
                    id,
                    lambda: self._make_rows(id, generation, context),
                    lambda rows: self._enqueue(rows, context),
                )
            case Tokenize() | Detokenize():
                answer_query(command, self._frontend, self._background, self.events.append)
            case Cancel(id):
                self._background.cancel(id)
                self.engine.cancel(id)
            case SetBudget(total, ceiling):
                self.engine.memory.set_budget(Budget(total, self._model.footprint))
                self._context = Budget(ceiling, self._model.footprint).context(self._own_context)
            case Load():
                raise ValueError("a worker loads one model")
            case _:
                self._fail(command.id, RequestError("this model only generates text"))

    def _fail(self, request: int, error: Exception) -> None:
        self.events.append(failure(request, error))

    def _make_rows(self, request: int, generation: Generation, context: int) -> list[Row]:
        frontend, width = self._frontend, self._model.network.logits_width
        prepared = frontend.prepare(generation, context)
        prompt = prepared.tokens
        max_length = min(context, len(prompt) + (generation.max_tokens or context))
        predicted = (
            PredictedText(frontend.encode_text(generation.prediction, context))
            if generation.prediction
            else None
        )
        speculate = generation.speculate is not False and bool(self.engine.speculator.drafters)
        rows = []
        for choice in range(generation.choices):
            tokens = list(prompt)
            row = Row(
                request,
                choice,
                tokens,
                max_length,
                prepared.new_reply(),
                RowSampling(generation.sampling, self._defaults, choice, prompt, width),
                generation.top_logprobs,
                frontend.token_bytes,
                self._checkpoints(prepared.boundaries, len(prompt)),
                Lookup(tokens) if speculate else None,
                Prediction(predicted) if predicted else None,
            )
            if generation.resume:
                sent = generation.resume[choice]
                for token, confidence in zip(
                    sent.tokens, sent.confidences or [0.0] * len(sent.tokens), strict=True
                ):
                    if not row.done:
                        row.append(token, confidence)
            rows.append(row)
        return rows

    def _checkpoints(self, boundaries: list[int], prompt_length: int) -> set[int]:
        if not self._model.footprint.needs_snapshots:
            return set()  # any prefix can be restored
        lengths = {min(boundary, prompt_length - 1) for boundary in boundaries}
        if max(lengths, default=0) < prompt_length - _NEAR_THE_END:
            lengths.add(prompt_length - 1)  # for a regenerate
        return lengths

    def _enqueue(self, rows: list[Row], context: int) -> None:
        self.events.append(Accepted(rows[0].request, rows[0].usage.prompt_tokens, context))
        self.events += [row.finished() for row in rows if row.done]
        self.engine.queue.waiting += [row for row in rows if not row.done]

    def step(self) -> bool:
        return self.engine.step()

    def stats(self) -> Stats:
        engine, live = self.engine, self.engine.memory.live_bytes
        needed, wanted = engine.memory_demand()
        return Stats(
            memory_budget=engine.memory.budget.total,
            context=self._context,
            memory_used=self._model.footprint.weight_bytes + live + self.prefixes.nbytes,
            peak_memory=mx.get_peak_memory(),
            live_bytes=live,
            prefix_bytes=self.prefixes.nbytes,
            running=len(engine.running),
            waiting=len(engine.queue.waiting) + len(self._background),
            preemptions=engine.preemptions,
            memory_needed=needed,
            memory_wanted=wanted,
            computed_tokens=engine.computed_tokens,
        )

    def close(self) -> None:
        self._background.close()
        self.engine.save_running_rows()
        self.prefixes.close()
