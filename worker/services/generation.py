"""A text model's worker: turns commands into requests for the engine, doing the slow parts off its loop."""

import time
from array import array
from pathlib import Path

from ...protocol.commands import Cancel, Command, Detokenize, Generate, Load, SetBudget, Tokenize
from ...protocol.errors import RequestError, context_overflow
from ...protocol.events import Accepted, ModelInfo, RequestEvent, Stats
from ...protocol.generation import Generation
from ...protocol.vision import image_error
from ..distributed.leader import SplitExecutor
from ..engine.engine import Engine
from ..engine.executor import Executor
from ..engine.read_ahead.prefetcher import NextTurnPrefetcher
from ..engine.sequence import Request, Sequence
from ..engine.speculation.line_numbers import UnnumberedLines
from ..model import loading
from ..model.vision.encoder import ImageEncoder
from ..plan.budget import SHORTEST_CONTEXT, budget_for, check_usable, context_for
from ..plan.images import PromptImages
from ..plan.sampling import model_defaults, resolve
from ..runtime.background import Background, lane_for
from ..runtime.link import Link, failure
from ..text.output.grammar_cache import needs_grammar
from ..text.prompt.queries import answer_query
from .early_frontend import EarlyFrontend

# Attention is timed only after this long with nothing to do, as a program's next request comes sooner.
_IDLE_SECONDS = 1.0


class GenerationService:
    def __init__(self, load: Load, link: Link) -> None:
        folder, early_frontend = Path(load.folder), EarlyFrontend(load)
        self.model = model = loading.load(load, early_frontend.start)
        self._frontend = frontend = early_frontend.result(model.network.logits_width)
        self._unnumbered = UnnumberedLines(frontend.encode_text)
        self._defaults = model_defaults(folder)
        self._encoder = ImageEncoder(frontend.image_reader, load.dtype) if frontend.image_reader else None
        self._executor = (SplitExecutor if load.part else Executor)(model, load, link, self._encoder)
        self._footprint = footprint = self._executor.spec.footprint
        self._own_context = min(model.spec.context, load.context or model.spec.context)
        assert load.memory_budget
        self._granted = SetBudget(load.memory_budget, load.memory_ceiling or load.memory_budget)
        check_usable(footprint, self._executor.usable(self._granted).memory_ceiling)
        self.engine = Engine(self._executor, load)
        self._scheduler = self.engine.scheduler
        self.events: list[RequestEvent] = []
        self._apply_budget()
        self._busy_at = 0.0
        self._background = Background(link, self._fail)
        self.prefetcher = NextTurnPrefetcher(self._scheduler, link, self._prepare)
        self.info = ModelInfo(
            "generate",
            self._context,
            footprint.weight_bytes,
            frontend.supports_tools,
            frontend.supports_thinking,
            frontend.template,
            tuple(drafter.name for drafter in self._scheduler.speculator.drafters),
            min_budget=budget_for(footprint, SHORTEST_CONTEXT),
            max_budget=budget_for(footprint, self._own_context),
            format=frontend.format,
            infill=frontend.supports_infill,
            refused_adapters=model.adapters.refused,
            warnings=tuple(model.warnings),
        )

    def handle(self, command: Command) -> None:
        match command:
            case Generate(id, generation, accepted_context):
                context = accepted_context or min(self._context, generation.context or self._context)
                self.prefetcher.arrived(id, generation, context)
                self._background.run(
                    id,
                    lambda: self._prepare(id, generation, context),
                    lambda prepared: self._enqueue(*prepared, context, bool(accepted_context)),
                    lane_for(generation.prompt, needs_grammar(generation)),
                )
            case Tokenize() | Detokenize():
                answer_query(command, self._frontend, self._background, self.events.append)
            case Cancel(id):
                self._background.cancel(id)
                self.prefetcher.forget(id)
                self._scheduler.cancel(id)
            case SetBudget():
                self._granted = command
                self._apply_budget()
            case Load():
                raise ValueError("a worker loads one model")
            case _:
                self._fail(command.id, RequestError("this model only generates text"))

    def _apply_budget(self) -> None:
        self._usable = usable = self._executor.usable(self._granted)
        self._scheduler.set_budget(usable.memory_budget)
        self._context = context_for(self._footprint, usable.memory_ceiling, self._own_context)

    def _fail(self, request: int, error: Exception) -> None:
        self.prefetcher.forget(request)
        self.events.append(failure(request, error))

    def _prepare(self, id: int, generation: Generation, context: int) -> tuple[Request, list[Sequence]]:
        """The request, and those of its choices that had finished before it was resumed."""
        frontend, prediction = self._frontend, generation.prediction
        adapter = self.model.adapters.find(generation.adapter, resuming=bool(generation.resume))
        prepared = frontend.prepare(generation, context)
        request = Request(
            id,
            array("I", prepared.tokens),
            min(context, len(prepared.tokens) + (generation.max_tokens or context)),
            resolve(generation.sampling, self._defaults, self._footprint.vocabulary_size),
            prepared.new_reply,
            frontend.token_bytes,
            generation.choices,
            prepared.boundaries,
            generation.top_logprobs,
            generation.speculate is not False and bool(self.info.drafters),
            frontend.encode_text(prediction, context) if prediction else [],
            PromptImages(prepared.spans, prepared.by_digest),
            traced=generation.traced,
            sibling=generation.sibling,
            adapter=adapter,
        )
        if request.speculate:
            request.unnumbered = self._unnumbered.tokens(generation.prompt)
        return request, request.resume(generation.resume)

    def _enqueue(self, request: Request, finished: list[Sequence], context: int, resumed: bool) -> None:
        if request.images.spans:
            self._measure_images(request.images)
        if not resumed:
            context = self._context_now(request, context)
        request.max_length = min(request.max_length, context)
        prompt = b"".join(map(request.token_bytes, request.prompt)) if request.traced else None
        self.events.append(Accepted(request.id, len(request.prompt), context, prompt))
        self.events += [sequence.finish_event(time.perf_counter()) for sequence in finished]
        self._scheduler.add(request)

    def _measure_images(self, images: PromptImages) -> None:
        assert self._encoder
        if cause := self.model.network.image_refusal:
            raise image_error(None, cause)
        for span in images.spans:
            cost = self._encoder.cost(span.layout)
            if span.layout.two_way:
                chunk = self._footprint.pass_bytes(1, span.layout.tokens, span.end)
                cost = cost._replace(workspace=max(cost.workspace, chunk))
            images.costs[span.digest] = cost

    def _context_now(self, request: Request, context: int) -> int:
        """The context that a request is accepted under. The ceiling may have fallen while it was prepared."""
        if len(request.prompt) >= (context := min(context, self._context)):
            raise context_overflow(len(request.prompt), context)
        if not (nbytes := request.images.nbytes()):
            return context
        # A sequence that is preempted at any length must be able to read its images again.
        ceiling = self._usable.memory_ceiling
        context = context_for(self._footprint, ceiling - nbytes, context)
        if len(request.prompt) >= context:
            needed = budget_for(self._footprint, len(request.prompt) + 1) + nbytes
            raise image_error(
                None,
                f"with it the model needs {needed / 1e6:,.1f} MB, and its memory budget is "
                f"{ceiling / 1e6:,.1f} MB. Send a smaller image or a shorter prompt",
            )
        return context

    def step(self) -> bool:
        rested = not self._background and time.monotonic() > self._busy_at + _IDLE_SECONDS
        self.events += self.engine.step(timing := rested and bool(self.model.timings.untimed))
        if self._executor.usable(self._granted) != self._usable:
            self._apply_budget()
        busy = self._scheduler.busy
        idle = not (busy or self._background or self._scheduler.queue.num_waiting)
        self.prefetcher.observe(self.events, idle)
        if not idle:
            self._busy_at = time.monotonic()
        elif self._frontend.image_reader:
            self._frontend.image_reader.drop_tiles()
        return busy or timing

    def stats(self) -> Stats:
        scheduler, queue, ledger = self._scheduler, self._scheduler.queue, self._scheduler.cache.ledger
        needed, wanted = queue.memory_demand()
        stats = Stats(
            memory_budget=ledger.budget,
            context=self._context,
            memory_used=ledger.used,
            live_bytes=ledger.live,
            prefix_bytes=ledger.cached,
            running=len(queue.running),
            waiting=queue.num_waiting + len(self._background),
            preemptions=queue.preemptions,
            memory_needed=needed,
            memory_wanted=wanted,
            memory_full=queue.memory_full,
            computed_tokens=scheduler.computed_tokens,
            drafts={
                each.name: (each.drafted, each.accepted)
                for each in scheduler.speculator.drafters
                if each.network or each.drafted
            },
        )
        return self._executor.report(stats)

    def close(self) -> None:
        self._background.close()
        self.prefetcher.close()
        self.engine.close()
