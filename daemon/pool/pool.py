"""What the routes call: requests by model name, and the state of things."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version

from msgspec.structs import replace

from ...protocol.commands import Embed, ModelKind, Query, Rerank, Tokenize, Transcribe
from ...protocol.errors import Fault, RequestError
from ...protocol.events import Answer
from ...protocol.generation import Generation
from ..catalog.catalog import ServedModel
from ..catalog.live import LiveConfig
from ..config.profile import prompt_defaults, with_defaults
from ..mac import StayAwake
from .records import Counters, Health, ModelCard, RequestRecord, State, Status
from .requests.job import Job
from .requests.stream import Stream
from .requests.transcript import Transcript
from .requests.watched import Trace, WatchedStream
from .supervisor import Supervisor
from .waits import job_waits_for

log = logging.getLogger(__name__)

_KINDS = {
    "generate": "a text generation model",
    "embed": "an embedding model",
    "rerank": "a reranking model",
    "transcribe": "a transcription model",
}
_STOPPING = "mlxd is stopping"


class Pool:
    def __init__(self, live: LiveConfig, on_outdated: Callable[[str], None]) -> None:
        """`on_outdated` is called when an upgrade has replaced the code that workers are started from."""
        self._live = live
        self._counters = Counters()
        self.observers: list[Callable[[RequestRecord], None]] = [self._counters.add]
        self.watchers: list[Callable[[Trace], None]] = []
        self.started = asyncio.Event()  # the models named on the command line are loaded
        self.stopping = False
        self._supervisor = Supervisor(live, on_outdated)
        self._jobs: dict[str, Job] = {}
        self._cleared: set[str] = set()  # missing models whose failure the owner has cleared
        self._idle = asyncio.Event()
        self._awake = StayAwake()
        self._began, self._began_at = time.monotonic(), time.time()
        self._version = version("mlxd")

    @contextmanager
    def generate(
        self, name: str | None, generation: Generation, keep_alive: float | None = None
    ) -> Iterator[Stream]:
        """Leaving the block cancels the request if it has not ended."""
        model = self._find(name, "generate")
        generation = with_defaults(generation, model.settings)
        adapter = model.adapter and model.adapter.folder
        generation = replace(generation, adapter=adapter, traced=bool(self.watchers))
        arguments = model, keep_alive, generation, self._supervisor.submit
        stream = WatchedStream(self.watchers, *arguments) if generation.traced else Stream(*arguments)
        with self._running(stream):
            yield stream

    async def ask(self, name: str | None, query: Query, request_id: str, keep_alive: float | None) -> Answer:
        """The query's own id does not matter: each attempt gets one."""
        kind = "embed" if isinstance(query, Embed) else "rerank" if isinstance(query, Rerank) else None
        model = self._find(name, kind)
        if isinstance(query, Tokenize):
            query = Tokenize(0, *prompt_defaults(query.prompt, query.thinking, model.settings))
        job = Job(model, keep_alive, query)
        job.id = request_id
        with self._running(job):
            await job.ended()
        assert job.answer
        return job.answer

    @contextmanager
    def transcribe(self, name: str, command: Transcribe) -> Iterator[Transcript]:
        """Leaving the block cancels the request if it has not ended."""
        with self._running(transcript := Transcript(self._find(name, "transcribe"), command)):
            yield transcript

    async def load(self, name: str | None, keep_alive: float | None = None) -> None:
        model = self._find(name)
        self._supervisor.ensure_worker(model).retry_now()
        job = Job(model, keep_alive, model.load)
        with self._running(job):
            await job.ended()
        if cause := self._supervisor.ensure_worker(job.model).misfit(job.model):
            raise RequestError(cause, Fault.UNAVAILABLE)

    async def unload(self, name: str | None) -> None:
        """Unpin the model, clear its failure, let its running requests end, and wait for its memory."""
        if name and name in self._live.catalog.missing:
            self._cleared.add(name)
            return
        worker = self._supervisor.ensure_worker(self._find(name))
        worker.clear_failure()
        if worker.pinned:
            self._supervisor.pin(worker, False)
        worker.unload()
        await worker.stopped()

    def pin(self, name: str | None, pinned: bool) -> None:
        """A pinned model is loaded, and stays. This lasts until the daemon stops."""
        self._supervisor.pin(self._supervisor.ensure_worker(self._find(name)), pinned)

    def cancel(self, request_id: str) -> None:
        # A response's id is the request's, after a prefix such as "chatcmpl-" or "msg_".
        job = self._jobs.get(request_id.replace("_", "-").rpartition("-")[2])
        if job is None:
            raise RequestError(f"no running request has the id {request_id[:100]!r}", Fault.NOT_FOUND)
        job.fail(RequestError("the request was cancelled on the server"), "cancelled")

    def card(self, name: str | None) -> ModelCard:
        return self._card(self._find(name))

    def cards(self) -> list[ModelCard]:
        """The models that clients are offered."""
        return [card for card in self.all_cards() if card.offered]

    def all_cards(self) -> list[ModelCard]:
        catalog = self._live.catalog
        self._cleared &= catalog.missing.keys()
        missing = [
            ModelCard.of_missing(*each) for each in catalog.missing.items() if each[0] not in self._cleared
        ]
        return [*map(self._card, catalog.models.values()), *missing]

    def waiting_for(self, job: Job) -> str | None:
        if isinstance(job, Stream) and job.lagging:
            return "its client to read"
        worker = self._supervisor.workers.get(job.model.key)
        return job_waits_for(job, worker) if worker and job in worker.jobs else None

    def health(self, cards: list[ModelCard]) -> Health:
        if self.stopping:
            return "stopping"
        if not self.started.is_set():
            return "starting"
        troubled = sum(bool(card.error) for card in cards)  # failed, or on its way back from a crash
        return "ok" if not troubled else "degraded" if troubled < len(cards) else "unavailable"

    def status(self) -> Status:
        jobs = [job for job in self._jobs.values() if job.operation != "load"]
        requests, cards = [job.snapshot(self.waiting_for(job)) for job in jobs], self.all_cards()
        catalog = self._live.catalog
        tokens = self._counters.completion_tokens + sum(
            each.completion_tokens for each in requests if each.operation == "generate"
        )
        return Status(
            version=self._version,
            health=self.health(cards),
            started=self._began_at,
            uptime=time.monotonic() - self._began,
            memory_budget=self._supervisor.budget,
            memory_used=sum(w.stats.memory_used for w in self._supervisor.workers.values() if w.stats),
            models=cards,
            spare_pid=self._supervisor.launcher.spare_pid,
            unusable=catalog.unusable | {name: catalog.missing[name] for name in sorted(self._cleared)},
            requests=requests,
            counters=replace(
                self._counters, completion_tokens=tokens, worker_restarts=self._supervisor.restarts
            ),
            config_error=self._live.error,
        )

    async def preload(self, names: list[str]) -> list[RequestError]:
        """Load as many of these as fit together, and return the failures."""
        supervisor, models = self._supervisor, self._live.catalog.models
        workers = {worker for worker in supervisor.workers.values() if worker.pinned}
        chosen = []
        for name in filter(models.__contains__, names):
            wanted = workers | {supervisor.ensure_worker(models[name])}
            if len(names) == 1 or sum(map(supervisor.floor, wanted)) <= supervisor.budget:
                workers = wanted
                chosen.append(name)
        results = await asyncio.gather(*map(self.load, chosen), return_exceptions=True)
        return [result for result in results if isinstance(result, RequestError)]

    async def wait_until_started(self) -> None:
        await self.started.wait()
        if self.stopping:
            raise RequestError(_STOPPING, Fault.UNAVAILABLE)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the others some time to finish."""
        self.stopping = True
        self.started.set()
        for job in [job for job in self._jobs.values() if job.operation == "load"]:
            job.fail(RequestError(_STOPPING, Fault.UNAVAILABLE))
        if self._jobs:
            self._idle.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), None if seconds == math.inf else seconds)

    async def close(self) -> None:
        self.stopping = True
        for job in list(self._jobs.values()):
            job.fail(RequestError(_STOPPING, Fault.UNAVAILABLE))
        await self._supervisor.close()

    def _find(self, name: str | None, kind: ModelKind | None = None) -> ServedModel:
        model = self._live.catalog.find(name)
        if kind and model.load.kind != kind:
            raise RequestError(
                f"{model.name} is {_KINDS[model.load.kind]}, and this route needs {_KINDS[kind]}. "
                f'If it is one, set kind = "{kind}" in its config table'
            )
        return model

    @contextmanager
    def _running(self, job: Job) -> Iterator[None]:
        self._jobs[job.id] = job
        try:
            with self._awake:
                self._admit(job)
                yield
        finally:
            job.close()
            del self._jobs[job.id]
            if not self._jobs:
                self._idle.set()
            if job.operation != "load":
                record = job.record()
                log.info("%s", record.log_line())
                for observer in self.observers:
                    observer(record)

    def _admit(self, job: Job) -> None:
        worker = self._supervisor.ensure_worker(job.model)
        limit = job.model.load.max_batch + self._live.config.max_queue
        if self.stopping:
            job.fail(RequestError(_STOPPING, Fault.UNAVAILABLE))
        elif len(worker.jobs) >= limit:
            message = f"{job.model.name} already has {limit} requests running or queued: try again shortly"
            job.fail(RequestError(message, Fault.QUEUE_FULL))
        else:
            self._supervisor.submit(job)

    def _card(self, model: ServedModel) -> ModelCard:
        worker, checkpoint = self._supervisor.ensure_worker(model), model.checkpoint
        context = worker.context(self._supervisor.ceiling(worker))
        unloading = worker.unloading and worker.state is not State.STOPPING
        misfit = worker.misfit(model)
        return ModelCard(
            name=model.name,
            worker=worker.label,
            folder=model.load.folder,
            kind=model.load.kind,
            architecture=checkpoint.architecture,
            quantization_bits=checkpoint.quantization_bits,
            quantization=checkpoint.quantization,
            parameters=checkpoint.parameters,
            embedding_length=checkpoint.embedding_length,
            size=checkpoint.size,
            modified=checkpoint.modified,
            context=min(filter(None, (context, model.settings.context)), default=None),
            reasoning_format=model.settings.reasoning_format,
            state=State.FAILED if misfit else State.UNLOADING if unloading else worker.state,
            pinned=worker.pinned,
            expires=time.time() + worker.expiry - time.monotonic() if worker.expiry < math.inf else None,
            error=misfit or worker.error,
            offered=not (worker.checkpoint_broken or misfit),
            restarts=worker.restarts,
            pid=worker.pid,
            info=worker.info,
            stats=worker.stats,
            parts=worker.split.parts() if worker.split else [],
            adapter=model.adapter.folder if model.adapter else None,
            vision=checkpoint.vision,
            no_vision_reason=checkpoint.no_vision_reason,
        )
