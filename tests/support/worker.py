"""Drives a real generation service in this process, one step at a time."""

import itertools
import random
import time
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx

from mlxd.protocol.commands import Cancel, Generate, Load, SetBudget
from mlxd.protocol.events import Channel, Delta, Failed, Finished, Logprob, Progress, Usage
from mlxd.protocol.generation import Generation, RawTokens, Sampling
from mlxd.worker.engine.runner.entry_file import entry_bytes
from mlxd.worker.model.device import ON_GPU
from mlxd.worker.plan.ops import TOWER_KEY, RowGroup, features_key
from mlxd.worker.runtime.link import Link
from mlxd.worker.services.generation import GenerationService

from .tiny import FIRST_MARKER, VOCABULARY

# A GPU frees what a command buffer used only when it ends, and that is more than a tiny model's budget.
IN_FLIGHT = 40 << 20 if ON_GPU else 0
_STUCK_SECONDS = 120
_NO_LIMIT = mx.get_memory_limit()


def join(batches):
    """Move each of these caches' one row into the first, as one padded group."""
    group = RowGroup([(batch, 0) for batch in range(len(batches))], len(batches), 128)
    batches[0].regroup(dict(enumerate(batches)), [group], by_layer=False)


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(256) for _ in range(count)]


def endless(**settings):
    """Sampling that never picks one of the markers at the end of the tiny vocabulary."""
    return Sampling(logit_bias=dict.fromkeys(range(FIRST_MARKER, VOCABULARY), -100.0), **settings)


GREEDY = endless(temperature=0)


def raw(tokens, max_tokens, sampling=GREEDY, **settings) -> Generation:
    return Generation(RawTokens(list(tokens)), sampling, max_tokens=max_tokens, **settings)


@dataclass
class Choice:
    tokens: list[int] = field(default_factory=list)
    pieces: list[tuple[Channel, str]] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finished: Finished | None = None

    @property
    def usage(self) -> Usage:
        return self.finished.usage

    @property
    def reply(self) -> tuple:
        """All that must be the same on every path."""
        runs = itertools.groupby(self.pieces, lambda piece: piece[0])
        text = [(channel, "".join(text for _, text in run)) for channel, run in runs]
        counts = (
            self.usage.completion_tokens,
            self.usage.reasoning_tokens,
            self.usage.accepted_prediction_tokens,
        )
        return self.tokens, text, self.finished.reason, self.finished.stop_string, counts


@dataclass
class Outcome:
    id: int
    choices: list[Choice]
    failed: Failed | None = None
    cancelled: bool = False
    progress: list[Progress] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return self.cancelled or bool(self.failed) or all(choice.finished for choice in self.choices)

    def __getattr__(self, name):
        assert not self.failed, self.failed
        return getattr(self.choices[0], name)


class Worker:
    def __init__(self, folder: Path, memory_budget: int = 8 << 30, **settings) -> None:
        self.others = others = mx.get_active_memory()  # the bytes that earlier tests still hold
        self.link = Link("inproc://nobody")
        # Also after a load that fails: ZeroMQ hangs if an open socket is collected as part of a cycle.
        self._close_link = weakref.finalize(self, self.link.close)
        self.service = GenerationService(
            Load(str(folder), memory_budget=memory_budget, **settings), self.link
        )
        self.engine = self.service.engine
        # Over its memory limit, MLX waits for each operation, which on busy cores is 50 times as slow.
        # The limit is the whole process's, so it must leave room for the arrays of earlier tests.
        set_limits = self.engine.executor.set_limits
        self.engine.executor.set_limits = lambda budget: set_limits(budget + others)
        self.engine.executor.set_limits(memory_budget)
        self.scheduler, self.ledger = self.engine.scheduler, self.engine.scheduler.cache.ledger
        self.footprint = self.service.model.spec.footprint
        self._outcomes: dict[int, Outcome] = {}
        self._busy = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self) -> None:
        self.service.close()
        self._close_link()
        mx.set_memory_limit(_NO_LIMIT)

    def submit(self, generation: Generation) -> Outcome:
        """Returns once the request is in the queue, or refused."""
        outcome = Outcome(len(self._outcomes), [Choice() for _ in range(generation.choices)])
        self._outcomes[outcome.id] = outcome
        self.service.handle(Generate(outcome.id, generation))
        while not any(event.id == outcome.id for event in self.service.events):
            self.link.receive(1)
        return outcome

    def set_budget(self, budget: int, ceiling: int | None = None) -> None:
        """Returns once the worker keeps to it."""
        self.service.handle(SetBudget(budget, ceiling or budget))
        while self.scheduler.cache.shrinking:
            self.step()

    def cancel(self, outcome: Outcome) -> None:
        outcome.cancelled |= not outcome.ended
        self.service.handle(Cancel(outcome.id))

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            self.link.receive(0 if self._busy else 0.001)
            self._busy = self.service.step()
            for event in self.service.events:
                self._note(self._outcomes[event.id], event)
            self.service.events.clear()

    def _note(self, outcome: Outcome, event) -> None:
        if isinstance(event, Failed):
            outcome.failed = event
        elif isinstance(event, Progress):
            outcome.progress.append(event)
        elif isinstance(event, Delta | Finished):
            choice = outcome.choices[event.choice]
            assert not choice.finished, "an event came after the last"
            if isinstance(event, Finished):
                choice.finished = event
            else:
                choice.tokens += event.tokens
                choice.pieces += [(piece.channel, piece.text) for piece in event.pieces]
                choice.logprobs += event.logprobs or []

    def drain(self) -> None:
        """Step until every request has ended and the disk is up to date."""
        self.step()
        deadline = time.monotonic() + _STUCK_SECONDS
        while self._busy or self.ledger.disk.busy or not all(o.ended for o in self._outcomes.values()):
            assert time.monotonic() < deadline, f"the engine is stuck: {self.service.stats()}"
            self.step()

    def run(self, generation: Generation) -> Outcome:
        outcome = self.submit(generation)
        self.drain()
        return outcome

    def run_staggered(self, generations, rng: random.Random) -> list[Outcome]:
        outcomes = []
        for generation in generations:
            outcomes.append(self.submit(generation))
            self.step(rng.randrange(4))
        self.drain()
        return outcomes

    def evict(self, down_to: int = 0) -> None:
        """Push prefixes out of memory, once the disk has them."""
        self.flush()
        plan = []
        assert self.ledger.shrink_to(plan, down_to)
        self.engine.executor.execute(plan)

    def flush(self) -> None:
        self.scheduler.cache.flush(plan := [])
        self.scheduler.cache.record(self.engine.executor.execute(plan))
        self.drain()

    def assert_accounts_balance(self) -> None:
        entries, stored = list(self.ledger._resident), self.engine.executor.runner.store.entries
        stats = self.service.stats()
        assert (stats.live_bytes, stats.running, stats.waiting) == (0, 0, 0)
        assert not self.scheduler.queue.requests
        assert not self.engine.executor.runner.caches
        held = {key: entry_bytes(arrays) for key, arrays in stored.items()}
        if images := self.engine.executor.runner._images:
            held |= {features_key(digest): done.features.nbytes for digest, done in images.encodings.items()}
            held |= {entry.key: entry.nbytes for entry in entries if entry.key == TOWER_KEY}
        counted = {entry.key: entry.nbytes for entry in entries}
        if self.footprint.opaque:  # its snapshots are counted by an upper bound
            assert counted.keys() == held.keys()
            assert all(0.75 * counted[key] <= held[key] <= counted[key] for key in held), (counted, held)
        else:
            assert counted == held
        assert stats.prefix_bytes == sum(counted.values())
        assert stats.memory_used <= stats.memory_budget
        assert not self.ledger.pinned and not any(entry.pins or entry.writing for entry in entries)
