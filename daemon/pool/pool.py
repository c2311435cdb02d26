"""What the routes call: requests by model name, and the state of things."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from importlib.metadata import version

from msgspec.structs import replace

from ...protocol.commands import Embed, ModelKind, Query, Rerank, Tokenize
from ...protocol.errors import Fault, RequestError
from ...protocol.events import Answer
from ...protocol.generation import Generation
from ..config.catalog import Offer
from ..config.live import LiveConfig
from ..config.profile import prompt_defaults, with_defaults
from ..mac import StayAwake
from .fleet import Fleet
from .job import Arrival, Job, Question
from .records import Counters, ModelCard, RequestRecord, State, Status
from .stream import Stream

log = logging.getLogger(__name__)

_KINDS = {"generate": "a text generation model", "embed": "an embedding model", "rerank": "a reranking model"}
_STOPPING = "mlxd is stopping"


class Pool:
    def __init__(self, live: LiveConfig, on_outdated: Callable[[str], None]) -> None:
        """`on_outdated` is called when an upgrade has replaced the code that workers are started from."""
        self._live = live
        self._counters = Counters()
        self.observers: list[Callable[[RequestRecord], None]] = [self._counters.add]
        self.started = asyncio.Event()  # the models named on the command line are loaded
        self.stopping = False
        self._fleet = Fleet(live, self._count_restart, on_outdated)
        self._jobs: dict[str, Job] = {}
        self._idle = asyncio.Event()
        self._awake = StayAwake()
        self._began = time.monotonic()
        self._version = version("mlxd")

    @asynccontextmanager
    async def generate(
        self, name: str | None, generation: Generation, keep_alive: float | None = None
    ) -> AsyncIterator[Stream]:
        """Entering waits until the prompt is accepted. Leaving cancels whatever is left."""
        offer = self._find(name, "generate")
        stream = Stream(offer, keep_alive, with_defaults(generation, offer.settings), self._enqueue)
        with self._running(stream):
            try:
                await stream.accepted()
                yield stream
            finally:
                stream.close()

    async def ask(
        self, name: str | None, make: Callable[[int], Query], keep_alive: float | None = None
    ) -> Answer:
        query = make(0)
        kind = "embed" if isinstance(query, Embed) else "rerank" if isinstance(query, Rerank) else None
        offer = self._find(name, kind)
        if isinstance(query, Tokenize):
            query = Tokenize(0, *prompt_defaults(query.prompt, query.thinking, offer.settings))
        question = Question(offer, keep_alive, query)
        with self._running(question):
            return await question.result

    async def load(self, name: str | None, keep_alive: float | None = None) -> None:
        offer = self._find(name)
        self._fleet.worker_for(offer).forgive()
        arrival = Arrival(offer, keep_alive)
        with self._running(arrival):
            await arrival.result

    async def unload(self, name: str | None) -> None:
        """Unpin the model, let its running requests finish, and wait until its memory is free."""
        offer = self._find(name)
        worker = self._fleet.worker_for(offer)
        worker.forgive()  # a model that nobody wants any more is no cause for bad health
        if worker.pinned:
            self._fleet.pin(offer.load, False)
        if worker.resident and worker.task:
            worker.unloading = worker.held = True
            self._fleet.replan()
            await asyncio.wait([worker.task])

    def pin(self, name: str | None, pinned: bool) -> None:
        """A pinned model is loaded, and stays. This lasts until the daemon stops."""
        self._fleet.pin(self._find(name).load, pinned)

    def cancel(self, request_id: str) -> None:
        # A response's id is the request's, after a prefix such as "chatcmpl-" or "msg_".
        job = self._jobs.get(request_id.replace("_", "-").rpartition("-")[2])
        if job is None:
            raise RequestError(f"no running request has the id {request_id[:100]!r}", Fault.NOT_FOUND)
        job.fail(RequestError("the request was cancelled on the server"), "cancelled")

    def card(self, name: str | None) -> ModelCard:
        return self._card(self._find(name))

    def cards(self) -> list[ModelCard]:
        return [self._card(offer) for offer in self._live.catalog.offers.values()]

    def status(self) -> Status:
        requests = [job.snapshot() for job in self._jobs.values() if job.operation != "load"]
        tokens = self._counters.completion_tokens + sum(request.completion_tokens for request in requests)
        return Status(
            version=self._version,
            uptime=time.monotonic() - self._began,
            memory_budget=self._fleet.budget,
            memory_used=sum(w.stats.memory_used for w in self._fleet.workers.values() if w.stats),
            models=self.cards(),
            requests=requests,
            counters=replace(self._counters, completion_tokens=tokens),
            config_error=self._live.error,
        )

    async def preload(self, names: list[str]) -> list[RequestError]:
        """Load as many of these as fit together, and return the failures."""
        workers = {w: None for w in self._fleet.workers.values() if w.pinned}
        chosen = []
        for name in names:
            wanted = workers | {self._fleet.worker_for(self._find(name)): None}
            if len(names) == 1 or sum(map(self._fleet.need, wanted)) <= self._fleet.budget:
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
        await self._fleet.close()

    def _find(self, name: str | None, kind: ModelKind | None = None) -> Offer:
        offer = self._live.catalog.find(name)
        if kind and offer.load.kind != kind:
            raise RequestError(
                f"{offer.name} is {_KINDS[offer.load.kind]}, and this route needs {_KINDS[kind]}. "
                f'If it is one, set kind = "{kind}" in its config table'
            )
        return offer

    @contextmanager
    def _running(self, job: Job) -> Iterator[None]:
        self._jobs[job.id] = job
        try:
            with self._awake:
                self._admit(job)
                yield
        finally:
            job.end("cancelled")
            del self._jobs[job.id]
            if not self._jobs:
                self._idle.set()
            if job.operation != "load":
                record = job.record()
                log.info("%s", record.log_line())
                for observer in self.observers:
                    observer(record)

    def _admit(self, job: Job) -> None:
        worker = self._fleet.worker_for(job.offer)
        limit = job.offer.load.max_batch + self._live.config.max_queue
        if self.stopping:
            job.fail(RequestError(_STOPPING, Fault.UNAVAILABLE))
        elif len(worker.jobs) >= limit:
            message = f"{job.offer.name} already has {limit} requests running or queued: try again shortly"
            job.fail(RequestError(message, Fault.QUEUE_FULL))
        else:
            self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        worker = self._fleet.worker_for(job.offer)
        if worker.state is State.FAILED and time.monotonic() < worker.retry_at:
            job.fail(RequestError(worker.refusal, Fault.UNAVAILABLE))
            return
        worker.last_name, worker.keep_alive = job.offer.name, job.keep_alive
        worker.jobs.add(job)
        if worker.state is State.READY and not worker.held:
            worker.jobs.dispatch(admit_new=True)
        else:
            self._fleet.replan()

    def _card(self, offer: Offer) -> ModelCard:
        worker, checkpoint = self._fleet.worker_for(offer), offer.checkpoint
        expiry = self._fleet.expiry(worker)
        return ModelCard(
            name=offer.name,
            worker=worker.name,
            folder=offer.load.folder,
            kind=offer.load.kind,
            architecture=checkpoint.architecture,
            quantization_bits=checkpoint.quantization_bits,
            size=checkpoint.size,
            modified=checkpoint.modified,
            context=min(filter(None, (worker.context, offer.settings.context)), default=None),
            reasoning_format=offer.settings.reasoning_format,
            state=worker.state,
            pinned=worker.pinned,
            expires=time.time() + expiry - time.monotonic() if expiry < math.inf else None,
            error=worker.error,
            restarts=worker.restarts,
            pid=worker.pid,
            info=worker.info,
            stats=worker.stats,
        )

    def _count_restart(self) -> None:
        self._counters.worker_restarts += 1
