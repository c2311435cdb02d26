"""Plans each step, and takes in its result.

Always true:
- A sequence is in its request's queue or in exactly one batch.
- A plan holds at most one pass to sample. It may also start the next pass of the same batch.
- Batches change only while no pass is open, so a sequence that ends keeps its row until the device is done.
"""

import math
from itertools import count

from ...protocol.commands import Load
from ...protocol.events import Progress, RequestEvent
from ..link import failure
from ..plan.ops import EntryKey, Plan, Result
from ..plan.spec import ModelSpec, Pressure
from .batches import Batches
from .chunks import ChunkPlanner
from .costs import CostModel
from .decoding import DecodePlanner
from .drafters import DraftSource, ForcedDrafter, NetworkDrafter, NgramDrafter, PredictionDrafter
from .idle import IdleReader
from .index import Entry
from .ledger import Ledger, Tier
from .passes import ScheduledPass
from .regression import Shape
from .residency import Residency
from .sequence import Request
from .speculator import Speculator
from .time_sharing import TimeSharing
from .workspace import WorkspaceModel

# Under pressure, how often and how much of the prefixes is evicted.
_RELIEF_SECONDS, _RELIEF_SHARE = 1.0, 0.25


class Scheduler:
    def __init__(self, spec: ModelSpec, settings: Load, on_disk: dict[EntryKey, int] | None = None) -> None:
        """`on_disk` gives the size of each entry that the disk has, or is None if there is no disk cache."""
        assert settings.memory_budget
        self.ledger = ledger = Ledger(spec.footprint, settings.memory_budget, on_disk is not None)
        for key, nbytes in (on_disk or {}).items():
            ledger.index.add(Entry(key, nbytes, on_disk=True))
        self.costs, self._workspace = CostModel(spec), WorkspaceModel(spec.footprint)
        self.batches = batches = Batches(spec, ledger, self.costs)
        prefix_cache = settings.prefix_cache and spec.can_save
        self.residency = Residency(spec, ledger, batches, self._workspace, prefix_cache, self.fail)
        drafters: list[DraftSource] = [ForcedDrafter(), PredictionDrafter(), NgramDrafter()]
        drafters += map(NetworkDrafter, spec.drafters)
        self.speculator = Speculator(
            drafters if settings.speculation and spec.can_undo else [], self.costs, self.fail
        )
        self.computed_tokens = 0
        self.images = self.residency.images
        self._chunks = ChunkPlanner(spec, ledger, batches, self.costs, self._workspace, self.images)
        self._decoding = DecodePlanner(spec.footprint, ledger, batches, self.speculator, self.fail)
        prefixes = self.residency.prefixes
        self.idle = IdleReader(
            spec.footprint, ledger, batches, self.costs, self._workspace, prefixes, self.fail
        )
        self._time = TimeSharing()
        self._max_batch = settings.max_batch
        self._arrivals = count()
        self._events: list[RequestEvent] = []
        self._pressure, self._relief_at = Pressure.NORMAL, 0.0
        self._changed = False  # something has happened that may let sequences start or leave
        self._may_merge = False
        self._pass: ScheduledPass | None = None  # the one that is being sampled
        self._ahead: ScheduledPass | None = None  # the one that was started behind it
        self._ahead_until = 0.0
        self._was_ahead = False
        self._began = 0.0  # when the time of the pass began to count

    @property
    def busy(self) -> bool:
        """Whether there is more to do at once."""
        return bool(
            self.batches.all or self._changed or self.ledger.plan or self._events or self.idle.reading
        )

    @property
    def pass_open(self) -> bool:
        return bool(self._pass or self._ahead)

    @property
    def num_running(self) -> int:
        return sum(not sequence.finished for sequence in self.batches.sequences)

    @property
    def num_waiting(self) -> int:
        return sum(request.num_waiting for request in self.residency.queue.requests.values())

    @property
    def memory_full(self) -> bool:
        """Whether a request that has a slot waits for memory."""
        blocked = self.residency.queue.blocked
        return bool(blocked and blocked.num_waiting) and self.num_running < self._max_batch

    def memory_demand(self) -> tuple[int, int]:
        return self.residency.demand(self._max_batch)

    def add(self, request: Request) -> None:
        request.arrival, self._changed = next(self._arrivals), True
        if request.num_waiting:
            self.residency.queue.requests[request.id] = request

    def cancel(self, request_id: int) -> None:
        if request := self.residency.queue.requests.get(request_id):
            self.residency.queue.drop(request)
            for sequence in request.running:
                sequence.finished = True
            self.residency.forget_if_ended(request)
            request.aborted = self._changed = True

    def fail(self, request: Request, error: Exception) -> None:
        if not request.aborted:
            self.cancel(request.id)
            self._events.append(failure(request.id, error))

    def set_budget(self, budget: int) -> None:
        """If no pass is open, the next step sheds what is over it."""
        self.ledger.budget, self._changed = budget, True

    def reconsider(self) -> None:
        """Start no more passes ahead, so that the open one ends."""
        self._changed = True

    def spill(self, budget: int) -> Plan | None:
        """A plan that moves to the disk what a lower budget would evict, or None once nothing is left to."""
        ledger = self.ledger
        if self.batches.least_bytes() > budget - ledger.weights:
            self.idle.stop()
            self.residency.release(set(self.batches.sequences))
        if ledger.make_room(ledger.budget - budget):
            return None
        ledger.write_all()
        return ledger.take_plan() if ledger.disk_busy else None

    def shut_down(self) -> Plan:
        """Save what is running, and write all that the disk lacks."""
        if self._pass and self._pass.has_drafts:
            self.ledger.plan.append(self._pass.commit())
        self.residency.release(set(self.batches.sequences))
        self.ledger.write_all()
        return self.ledger.take_plan()

    def schedule(self, now: float, pressure: Pressure) -> Plan:
        """Sample the open pass again, or the one that ran ahead, or else start a new one."""
        ledger = self.ledger
        ledger.now = now
        if pressure != self._pressure or (pressure and now >= self._relief_at):
            self._relieve(pressure, now)
        if self._pass:
            ledger.plan.append(self._pass.resample())
        else:
            self._was_ahead = self._ahead is not None
            self._pass, self._ahead = self._ahead or self._start_pass(now), None
            if self._pass:
                ledger.plan.append(self._pass.sample())
                if not self._changed and now < self._ahead_until:
                    self._ahead = self._decoding.run_ahead(self._pass.batch, continuing=self._was_ahead)
        ledger.settle_idle()
        return ledger.take_plan()

    def _relieve(self, pressure: Pressure, now: float) -> None:
        self._changed |= pressure != self._pressure
        self._pressure, self._relief_at = pressure, now + _RELIEF_SECONDS
        if pressure is Pressure.CRITICAL:
            self.ledger.shrink_to(self.ledger.pinned, Tier.DIRTY)
        elif pressure:
            self.ledger.shed(_RELIEF_SHARE)

    def _start_pass(self, now: float) -> ScheduledPass | None:
        """Let sequences leave and start, then plan a prefill chunk or a decoding step, whichever is due."""
        batches = self.batches
        self._began = self._began or now
        if ahead := self.idle.next_chunk(not (self.residency.queue.requests or self._pressure)):
            return ahead
        if self._changed or any(batch.outgrown for batch in batches.all):
            self._changed, self._may_merge = False, True
            slots = 1 if self._pressure is Pressure.CRITICAL else self._max_batch
            self.residency.update(slots, now, self._events)
            if self._pressure is Pressure.CRITICAL:
                self._relieve(self._pressure, now)  # of what the preempted have just left
        prefilling = [batch for batch in batches.all if batch.prefilling]
        decoding = [batch for batch in batches.all if batch not in prefilling]
        self._time.begin_step(prefilling, decoding, now)
        if seconds := self._time.prefill_seconds:
            self._ahead_until = -math.inf
            for waiting in decoding:
                waiting.plain_steps = 0
            batch = self._time.next_prefill(filter(self.images.can_run, prefilling))
            if self.images.plan_encoding(batch, seconds):
                return None
            batch, counts = self._chunks.plan(batch, prefilling, seconds, bool(decoding))
            shape = Shape(len(counts), max(counts), batch.context, prefill=True)
            chunk = ScheduledPass(batch, shape, self.fail)
            self.ledger.plan += chunk.forward(counts, {}, batches.cached_drafter)
            return chunk
        if not decoding:
            return None
        if self._may_merge:
            self._may_merge, decoding = False, batches.merge_decoding()
        batch = self._time.next_decode(decoding)
        step = self.costs.seconds(Shape(len(batch.sequences), 1, batch.context))
        self._ahead_until = self._time.overlap_deadline(bool(prefilling), len(decoding) > 1, now, step)
        return self._decoding.step(batch)

    def update(self, result: Result, now: float) -> list[RequestEvent]:
        for report in result.disk:
            self.ledger.note(report)
            self._changed |= bool(self.num_waiting)
        self._began += result.cache_seconds
        if result.encoded is not None:
            self._end_encoding_slice(result.encoded, now)
        if scheduled := self._pass:
            scheduled.record(result, now, self._events)
            if not scheduled.resampling:
                self._end_pass(scheduled, result, now)
        if not self.batches.all:
            self._began = 0.0
        events, self._events = self._events, []
        return events

    def _end_encoding_slice(self, encoded: bool, now: float) -> None:
        self._time.charge_prefill(now - self._began)
        self._began = now
        self.computed_tokens += 1  # so that the watchdog sees progress
        if encoded:
            self.images.note_encoded()

    def _end_pass(self, scheduled: ScheduledPass, result: Result, now: float) -> None:
        batch, shape = scheduled.batch, scheduled.shape
        seconds, self._began, self._pass = now - self._began, now, None
        if self._was_ahead == bool(self._ahead):  # otherwise this step held two passes, or none
            self.costs.observe(shape, seconds)
        if scheduled.has_drafts:
            self.ledger.plan.append(scheduled.commit())
        self._changed |= shape.prefill or any(sequence.finished for sequence in batch.sequences)
        self.computed_tokens += sum(len(segment.tokens) for segment in scheduled.segments) or shape.rows
        if shape.prefill:
            self._time.charge_prefill(seconds)
            self._end_chunk(scheduled, result)
        else:
            self._time.charge_step(batch, seconds)

    def _end_chunk(self, chunk: ScheduledPass, result: Result) -> None:
        batch, (rows, width, context, *_) = chunk.batch, chunk.shape
        reach = context + width
        if result.workspace is not None:
            self._workspace.observe(rows, width, reach, result.workspace)
        workspace = self._workspace.chunk_bytes(rows, width, reach) if batch.prefilling else 0
        for row, (sequence, segment) in enumerate(zip(batch.sequences, chunk.segments, strict=True)):
            if sequence.finished:
                continue
            if self.residency.prefixes:
                self.residency.prefixes.after_chunk(batch, row, segment.start, workspace)
            if not sequence.num_generated:
                progress = Progress(sequence.request.id, sequence.num_computed, sequence.usage.cached_tokens)
                self._events.append(progress)
