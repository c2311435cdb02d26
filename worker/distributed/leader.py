"""The executor of a split's leader (rank 0), which makes all ranks look like one Mac to the engine.

Always true:
- Every other rank gets each plan before the leader executes it, less what only the leader does.
- After the load the leader never waits for a rank here: they meet only in the model's collectives.
- No failure is handled here. The daemons watch each other, and end every rank when one is lost.
"""

import hashlib
import time
from collections import deque
from dataclasses import replace
from typing import TypeVar

import mlx.core as mx
import msgspec
import zmq

from ...protocol.codec import encode
from ...protocol.commands import Load, SetBudget
from ...protocol.curve import prove
from ...protocol.events import Stats
from ...protocol.split import Part, Peer, Traffic
from ..engine.executor import Executor
from ..model.loading import Model
from ..model.vision.encoder import ImageEncoder
from ..plan import ops
from ..plan.budget import SHORTEST_CONTEXT, budget_for
from ..plan.footprint import Footprint
from ..plan.ops import DiskReport, EntryKey, Plan, Result
from ..plan.spec import Pressure
from ..runtime.link import Link
from . import lockstep, messages
from .combining import combine_reports, combine_specs, on_every_disk, scale_of
from .group import open_group, reserve_port
from .messages import Demand, Join, Joined, Loaded, Room, Step

T = TypeVar("T")

_WAKE_MS = 20  # polling uses a little CPU, so the watchdog does not take a waiting leader for frozen
_STOP_MS = 6000  # for the other ranks to write their disk caches


class _RemoteRank:
    """Another rank's socket, and the conversion between its bytes and the leader's (see `combining.py`)."""

    def __init__(self, peer: Peer, secret: bytes, leader: Footprint) -> None:
        self.name = peer.name
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.sndhwm = self.socket.rcvhwm = self.socket.linger = 0
        prove(self.socket, secret)
        self.socket.connect(f"tcp://{peer.address}:{peer.port}")
        self.loaded = loaded = self.expect(Loaded)
        self.room = loaded.room
        self.kept_budget = loaded.room.budget  # the latest of its budgets that the scheduler has got within
        self.scale = scale_of(loaded.spec.footprint, leader)
        self._own_weights, self._leader_weights = loaded.spec.footprint.weight_bytes, leader.weight_bytes

    def expect(self, kind: type[T]) -> T:
        while not self.socket.poll(_WAKE_MS):
            pass
        message = messages.decode_to_leader(self.socket.recv())
        assert isinstance(message, kind)
        return message

    def to_leader_bytes(self, nbytes: int) -> int:
        return self._leader_weights + int((nbytes - self._own_weights) / self.scale)

    def to_own_bytes(self, nbytes: int) -> int:
        """Rounded up, so that a grant of this size converts back to at least `nbytes`."""
        return self._own_weights + int((nbytes - self._leader_weights + 1) * self.scale) + 1


class SplitExecutor(Executor):
    def __init__(self, model: Model, load: Load, link: Link, encoder: ImageEncoder | None) -> None:
        """Waits until every rank has loaded its part and joined the group."""
        part = load.part
        assert part
        self._ranks = [_RemoteRank(peer, part.secret, model.spec.footprint) for peer in part.peers[1:]]
        super().__init__(self._join(model, part), load, link, encoder)
        self.on_disk = self._on_every_disk()
        for rank in self._ranks:
            link.watch(rank.socket)
        self._traffic = Traffic()
        # Disk reports by rank, for reads (True) and for writes. Each kind ends in the order planned.
        self._reports = {was_read: [deque[DiskReport]() for _ in part.peers] for was_read in (True, False)}
        self._stray: list[EntryKey] = []  # entries that only some ranks could read: all must drop them

    def _join(self, model: Model, part: Part) -> Model:
        """Open the group. Returns the model with the spec and the identity of all parts together."""
        loaded = [rank.loaded for rank in self._ranks]
        spec = combine_specs([model.spec, *(each.spec for each in loaded)], part.mode)
        for rank in self._ranks:
            _check(rank, model, spec.footprint)
        identities = model.identity + "".join(each.identity for each in loaded)
        identity = hashlib.sha256(identities.encode()).hexdigest()[:32]
        with reserve_port(part) as holder:
            ports = [holder.getsockname()[1], *(each.ring_port for each in loaded)]
        self._broadcast(Join(identity, ports))
        self._lockstep = lockstep.Lockstep(model.network.parts, part, open_group(part, ports))
        return replace(model, spec=spec, identity=identity)

    def _on_every_disk(self) -> dict[EntryKey, int] | None:
        """The entries of which every rank has its part, or None if any rank keeps no disk cache."""
        theirs = [rank.expect(Joined).on_disk for rank in self._ranks]
        if self.on_disk is None or None in theirs:
            return None
        scaled = [
            (dict(entries or ()), rank.scale) for entries, rank in zip(theirs, self._ranks, strict=True)
        ]
        return on_every_disk([(self.on_disk, 1.0), *scaled])

    def execute(self, plan: Plan) -> Result:
        if plan or self._stray:
            self._send_step(plan)
        self._lockstep.before(plan)
        result = super().execute(plan)
        if result.workspace is not None:  # it grows with a pass's shape, and not with a rank's layers
            result.workspace = int(result.workspace / min(1.0, *(rank.scale for rank in self._ranks)))
        self._queue_reports(0, result.disk)
        self._receive()
        result.disk = self._complete_reports()
        self._stray = [key for report in result.disk if report.was_read for key in report.absent]
        self.runner.store.drop(self._stray)
        return result

    def share_features(self, features: mx.array) -> mx.array:
        return lockstep.features_from_leader(features)

    def pressure(self, now: float) -> Pressure:
        return max(super().pressure(now), *(rank.room.pressure for rank in self._ranks))

    def usable(self, granted: SetBudget) -> SetBudget:
        """The tightest rank's budget and ceiling, in the leader's bytes."""
        return SetBudget(
            min(granted.memory_budget, *(rank.to_leader_bytes(rank.room.budget) for rank in self._ranks)),
            min(granted.memory_ceiling, *(rank.to_leader_bytes(rank.room.ceiling) for rank in self._ranks)),
        )

    def report(self, stats: Stats) -> Stats:
        """Each node lends memory by itself, so it too is told what the scheduler needs."""
        for rank in self._ranks:
            if stats.memory_budget <= rank.to_leader_bytes(rank.room.budget):
                rank.kept_budget = rank.room.budget
            needed, wanted = rank.to_own_bytes(stats.memory_needed), rank.to_own_bytes(stats.memory_wanted)
            cached = int(stats.prefix_bytes * rank.scale)
            rank.socket.send(encode(Demand(rank.kept_budget, needed, wanted, stats.memory_full, cached)))
        return msgspec.structs.replace(super().report(stats), traffic=self._traffic)

    def close(self) -> None:
        self._broadcast(messages.Stop())  # first, so that all ranks write their disk caches side by side
        super().close()
        for rank in self._ranks:
            while rank.socket.poll(_STOP_MS):
                if isinstance(messages.decode_to_leader(rank.socket.recv()), messages.Stopped):
                    break

    def _send_step(self, plan: Plan) -> None:
        began, traffic = time.perf_counter(), self._traffic
        size = self._broadcast(Step(traffic.steps, _for_other_ranks(plan), self._stray))
        traffic.steps += 1
        traffic.messages += len(self._ranks)
        traffic.bytes += size * len(self._ranks)
        traffic.seconds += time.perf_counter() - began

    def _broadcast(self, message: messages.ToRank) -> int:
        packed = encode(message)
        for rank in self._ranks:
            rank.socket.send(packed)
        return len(packed)

    def _receive(self) -> None:
        for number, rank in enumerate(self._ranks, 1):
            while rank.socket.poll(0):
                match messages.decode_to_leader(rank.socket.recv()):
                    case messages.Reported(reports):
                        self._queue_reports(number, reports)
                    case Room() as room:
                        rank.room = room

    def _queue_reports(self, number: int, reports: list[DiskReport]) -> None:
        for report in reports:
            self._reports[report.was_read][number].append(report)

    def _complete_reports(self) -> list[DiskReport]:
        """One report for each disk job that has ended on every rank."""
        complete: list[DiskReport] = []
        for by_rank in self._reports.values():
            while all(by_rank):
                complete.append(combine_reports([reports.popleft() for reports in by_rank]))
        return complete


def _check(rank: _RemoteRank, model: Model, footprint: Footprint) -> None:
    name, loaded = rank.name, rank.loaded
    if loaded.activation_type != (own := lockstep.activation_type(model.network.parts)):
        raise ValueError(f"{name} computes in {loaded.activation_type}, and the leader in {own}")
    if model.drafters and not loaded.spec.can_undo:
        raise ValueError(f"the layers on {name} cannot undo a rejected draft: set speculation = false")
    if loaded.room.ceiling < (least := rank.to_own_bytes(budget_for(footprint, SHORTEST_CONTEXT))):
        raise ValueError(
            f"the memory budget of {name}, {loaded.room.ceiling / 1e6:,.1f} MB, is too small: with one short "
            f"request its part needs {least / 1e6:,.1f} MB"
        )


def _for_other_ranks(plan: Plan) -> Plan:
    """Only the leader drafts, samples and encodes images, which also take most of a plan's bytes."""
    shared: Plan = []
    for op in plan:
        match op:
            case ops.Draft() | ops.Encode():
                pass
            case ops.Sample(batch):
                shared.append(ops.Sample(batch, [], []))
            case ops.Evict(keys):
                shared.append(ops.Evict([key for key in keys if key.kind <= ops.EntryKind.SNAPSHOT]))
            case _:
                shared.append(op)
    return shared
