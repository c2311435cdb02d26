"""A simulated Mac that serves one model."""

import itertools
import random
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from mlxd.protocol.commands import Load
from mlxd.protocol.events import Channel, Delta, Failed, Finished, Piece, RequestEvent, Usage
from mlxd.worker.engine.scheduler.scheduler import Scheduler
from mlxd.worker.engine.sequence import Request
from mlxd.worker.plan.budget import context_for
from mlxd.worker.plan.images import PromptImages
from mlxd.worker.plan.sampling import SamplingParams
from mlxd.worker.plan.spans import cache_keys
from mlxd.worker.plan.spec import DrafterSpec, Pressure

from .models import Architecture, working_set
from .runner import SimulatedRunner, extend, next_token

_PARAMS = SamplingParams(1.0, 0, 1.0, 0.0, 1.0, 0.0, 0.0, None, {}, 0)


class PlainReply:
    """All of it is content, and only the token limit ends it."""

    finish = stop_string = None
    channel, reasoning_tokens, wants_confidence = Channel.CONTENT, 0, False

    def allowed(self) -> None:
        return None

    def expected_tokens(self) -> list[int]:
        return []

    def push(self, token: int, confidence: float) -> list[Piece]:
        return []

    def cut(self) -> list[Piece]:
        self.finish = "length"
        return []


@dataclass
class Client:
    id: int
    prompt: list[int]
    sent_at: float
    tokens: list[list[int]]  # of each choice
    new_reply: Callable[[], Any]
    images: PromptImages
    times: list[float] = field(default_factory=list)  # of each delta
    usages: list[Usage] = field(default_factory=list)
    failed: Failed | None = None
    cancelled: bool = False

    @property
    def ended(self) -> bool:
        return len(self.usages) == len(self.tokens) or bool(self.failed) or self.cancelled

    @property
    def seconds(self) -> float:
        return self.times[-1] - self.sent_at

    @property
    def longest_gap(self) -> float:
        return max(later - earlier for earlier, later in itertools.pairwise(self.times))

    def right_tokens(self, choice: int) -> list[int]:
        keys, reply = cache_keys(array("I", self.prompt), self.images.spans), self.new_reply()
        digest, tokens = extend(0, [*keys, *self.prompt[len(keys) :]])[-1], []
        for _ in self.tokens[choice]:
            mask = reply.allowed()
            tokens.append(next_token(digest, _PARAMS.noise_stream(choice), mask and mask.tobytes()))
            reply.push(tokens[-1], 0.0)
            (digest,) = extend(digest, tokens[-1:])
        return tokens


class Mac:
    HOST_SECONDS = 2e-4  # of a step

    def __init__(
        self,
        model: Architecture,
        gigabytes: int = 128,
        *,
        budget: int | None = None,
        drafter: DrafterSpec | None = None,
        noise: float = 0.02,
        seed: int = 0,
        lacks: Iterable[str] = (),
        **settings: Any,
    ) -> None:
        """`lacks` names abilities in `ModelSpec`, such as `can_undo`."""
        self.spec = spec = replace(model.spec(*[drafter] if drafter else []), **dict.fromkeys(lacks, False))
        budget = budget or working_set(gigabytes)
        self.context = context_for(spec.footprint, budget, spec.context)
        self.random = random.Random(seed)
        self.pressure = Pressure.NORMAL
        self.runner = SimulatedRunner(model, spec, budget, noise, seed)
        self._settings = Load("simulated", memory_budget=budget, **settings)
        self.scheduler = Scheduler(spec, self._settings, {})
        self.clients: list[Client] = []

    def text(self, tokens: int) -> list[int]:
        return self.random.choices(range(100_000), k=tokens)

    def submit(self, prompt: list[int], max_tokens: int | None, choices: int = 1, **fields: Any) -> Client:
        """A chat, whose last five tokens ask for a reply."""
        assert len(prompt) < self.context
        fields = {
            "new_reply": PlainReply,
            "images": PromptImages(),
            "boundaries": [max(1, len(prompt) - 5)],
        } | fields
        tokens = [[] for _ in range(choices)]
        client = Client(
            len(self.clients), prompt, self.runner.now, tokens, fields["new_reply"], fields["images"]
        )
        self.clients.append(client)
        length = min(self.context, len(prompt) + (max_tokens or self.context))
        self.scheduler.add(
            Request(
                client.id, array("I", prompt), length, _PARAMS, token_bytes=bytes, choices=choices, **fields
            )
        )
        return client

    def cancel(self, client: Client) -> None:
        client.cancelled |= not client.ended
        self.scheduler.cancel(client.id)

    def set_budget(self, budget: int) -> None:
        """The runner enforces a lower one from the step after the scheduler has reached it."""
        self.scheduler.set_budget(budget)
        self.runner.budget = max(budget, self.runner.budget)

    def step(self) -> None:
        runner = self.runner
        if not self.scheduler.busy and runner.disk_busy:
            runner.wait_for_disk()
        runner.now += self.HOST_SECONDS
        plan = self.scheduler.schedule(runner.now, self.pressure)
        result = runner.execute(plan)
        for event in self.scheduler.update(result, runner.now):
            self._note(event)
        ledger = self.scheduler.cache.ledger
        runner.budget = max(ledger.budget, ledger.used)

    def _note(self, event: RequestEvent) -> None:
        client = self.clients[event.id]
        if isinstance(event, Delta):
            client.tokens[event.choice] += event.tokens
            client.times.append(self.runner.now)
        elif isinstance(event, Finished):
            client.usages.append(event.usage)
        elif isinstance(event, Failed):
            client.failed = event

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            assert self.scheduler.busy or self.runner.disk_busy, "the scheduler is stuck"
            self.step()

    def drain(self) -> None:
        self.run_until(lambda: not self.scheduler.busy and not self.runner.disk_busy)

    def ask(self, prompt: list[int], max_tokens: int | None, **fields: Any) -> Client:
        client = self.submit(prompt, max_tokens, **fields)
        self.run_until(lambda: client.ended)
        return client

    def warm_up(self) -> "Mac":
        self.ask(self.text(20), 4)
        return self

    def fill_prefix_cache(self) -> None:
        """With short conversations, so that nothing is learnt about long ones."""
        ledger = self.scheduler.cache.ledger
        while (before := ledger.cached) < ledger.room * 0.9:
            self.ask(self.text(min(1000, self.context - 1)), 1)
            self.drain()
            if ledger.cached <= before:
                return

    def restart(self, crash: bool) -> None:
        runner = self.runner
        if not crash:
            runner.execute(self.scheduler.shut_down())
            while runner.disk_busy:
                runner.wait_for_disk()
                runner.execute([])
        runner.lose_memory()
        on_disk = {key: runner.entry_bytes(key, digests) for key, digests in runner.disk.items()}
        self.scheduler = Scheduler(self.spec, self._settings, on_disk)
