"""Every rank but the leader: a worker on a node that executes the leader's plans, and decides nothing.

Between plans it sleeps on its socket, and never in a collective, which would spin.
"""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import zmq

from ...protocol.checkpoint import read_json
from ...protocol.codec import encode
from ...protocol.commands import Command, Load, SetBudget
from ...protocol.curve import guard
from ...protocol.events import ModelInfo, RequestEvent, Stats
from ..engine.executor import Executor
from ..engine.runner.images import ImageRunner, prefill_with_features
from ..engine.runner.runner import Runner
from ..engine.runner.store import Store
from ..model import loading
from ..model.kv.batch import BatchCache, Stack
from ..model.loading import Model
from ..plan import ops
from ..runtime.link import Link
from . import lockstep, messages
from .group import open_group, reserve_port
from .messages import Demand, Join, Room, Step

_STEP_SECONDS = 0.25  # the longest it runs plans before it reads its node's commands and reports
_LULL_MS = 5  # a plan that comes within this time is taken in the same step
_MAX_PLAN_BYTES = 256 << 20  # the largest plan evicts a whole cache, whose keys take 4 bytes a token


class RankRunner(Runner):
    """It has no logits to wait for, so it only queues a decode step, and is ready for the next plan."""

    def __init__(
        self, model: Model, store: Store, images: ImageRunner | None, config: dict[str, Any]
    ) -> None:
        super().__init__(model, store, images)
        self._config = config

    def _prefill_image(self, segment: ops.Segment, stack: Stack) -> mx.array:
        return prefill_with_features(
            self._network, self._config, lockstep.features_from_leader(None), segment, stack
        )

    def _sample(self, op: ops.Sample) -> None:
        mx.async_eval(self.caches[op.batch].stacks[0].arrays())

    def _overlapped_forward(self, cache: BatchCache) -> None:
        stack = cache.stacks[0]
        self._network.prefill([[0]] * len(stack.lengths), stack)  # the pass gets the leader's tokens
        mx.async_eval(stack.arrays())

    def _measure_workspace(self) -> None:
        return None


class RankService:
    def __init__(self, load: Load, link: Link) -> None:
        assert load.part and load.memory_budget
        part, own = load.part, load.part.peers[load.part.rank]
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0
        guard(self._socket, part.secret, _MAX_PLAN_BYTES)
        self._socket.bind(f"tcp://{own.address}:{own.port}")
        self._room = Room(load.memory_budget, load.memory_ceiling or load.memory_budget)
        self._demand = Demand(load.memory_budget, 0, 0, False, 0)
        self._steps = 0

        model = loading.load(load)
        parts = model.network.parts
        with reserve_port(part) as holder:
            facts = model.identity, lockstep.activation_type(parts), holder.getsockname()[1], self._room
            self._wait_for(zmq.POLLOUT)  # the leader connects once its own part has loaded
            self._send(messages.Loaded(model.spec, *facts))
            self._wait_for(zmq.POLLIN)
        join = messages.decode_to_rank(self._socket.recv())
        assert isinstance(join, Join)
        self._lockstep = lockstep.Lockstep(parts, part, open_group(part, join.ring_ports))
        new_runner = partial(RankRunner, config=read_json(Path(load.folder, "config.json")))
        model = replace(model, identity=f"{join.identity}-{part.rank}")
        self._executor = executor = Executor(model, load, link, None, new_runner)
        self._send(messages.Joined(None if executor.on_disk is None else list(executor.on_disk.items())))
        self.info = ModelInfo("generate", 0, model.spec.footprint.weight_bytes)
        self.events: list[RequestEvent] = []
        self._executor.set_limits(self._room.budget)
        link.watch(self._socket)

    def _wait_for(self, event: int) -> None:
        """Polling uses a little CPU, which shows the node's watchdog that the load is not frozen."""
        while not self._socket.poll(_LULL_MS, event):
            pass

    def _send(self, message: messages.ToLeader) -> None:
        self._socket.send(encode(message))

    def handle(self, command: Command) -> None:
        assert isinstance(command, SetBudget)
        self._room = Room(command.memory_budget, command.memory_ceiling, self._room.pressure)
        self._send(self._room)
        self._executor.set_limits(self._room.budget)

    def step(self) -> bool:
        now = time.perf_counter()
        while time.perf_counter() < now + _STEP_SECONDS and self._socket.poll(_LULL_MS):
            match messages.decode_to_rank(self._socket.recv()):
                case Step() as step:
                    self._follow(step)
                case Demand() as demand:
                    self._demand = demand
                case messages.Stop():
                    self.close()
                    self._send(messages.Stopped())
        self._report(self._executor.runner.store.take_reports())
        if (pressure := self._executor.pressure(now)) != self._room.pressure:
            self._room.pressure = pressure
            self._send(self._room)
        return False

    def _follow(self, step: Step) -> None:
        if step.number != self._steps:  # collectives that do not match give garbage, and no error
            raise ConnectionError(f"plan {self._steps} was lost on its way from the leader")
        self._steps += 1
        self._executor.runner.store.drop(step.stray)
        self._lockstep.before(step.plan)
        self._report(self._executor.execute(step.plan).disk)

    def _report(self, reports: list[ops.DiskReport]) -> None:
        if reports:
            self._send(messages.Reported(reports))

    def stats(self) -> Stats:
        demand = self._demand
        return Stats(
            memory_budget=demand.budget,
            context=0,
            memory_used=mx.get_active_memory(),
            peak_memory=self._executor.runner.peak_memory,
            prefix_bytes=demand.cached,
            memory_needed=demand.needed,
            memory_wanted=demand.wanted,
            memory_full=demand.full,
        )

    def close(self) -> None:
        self._executor.close()
