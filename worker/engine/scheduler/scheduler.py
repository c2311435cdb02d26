"""Plans each step, and takes in its result. docs/architecture/engine.md traces one step.

Always true:
- A sequence is waiting in its request or running in exactly one batch.
- Only `schedule` and `shut_down` emit operations, into a plan that they create and pass down.
- A plan holds at most one pass to sample. It may also start the next pass of the same batch.
- Batches change only while no pass is open, so a sequence that ends keeps its row until the device is done.
"""

from ....protocol.commands import Load
from ....protocol.events import Progress, RequestEvent
from ...plan.ops import EntryKey, Plan, Result
from ...plan.spec import ModelSpec, Pressure
from ...runtime.link import failure
from ..cache_manager import Batch, CacheManager
from ..sequence import PREFETCH_ID, Request
from .costs import CostModel, Shape
from .decoding import DecodePlanner
from .drafters import DraftSource, ForcedDrafter, NgramDrafter, PredictionDrafter
from .network_drafter import NetworkDrafter
from .passes import ScheduledPass
from .prefill import PrefillPlanner
from .queue import RequestQueue
from .speculator import Speculator
from .time_sharing import TimeSharing

_RELIEF_SECONDS = 1.0  # between evictions under pressure, which gives the system time to report a new level


class Scheduler:
    def __init__(self, spec: ModelSpec, settings: Load, on_disk: dict[EntryKey, int] | None = None) -> None:
        """`on_disk` gives the size of each entry that the disk has, or is None if there is no disk cache."""
        assert settings.memory_budget
        self.cache = cache = CacheManager(spec, settings.memory_budget, settings.prefix_cache, on_disk)
        self.costs = CostModel(spec)
        drafters: list[DraftSource] = [ForcedDrafter(), PredictionDrafter(), NgramDrafter()]
        drafters += map(NetworkDrafter, spec.drafters if spec.can_undo else ())
        speculates = settings.speculation and (spec.can_undo or spec.can_rewind)
        self.speculator = Speculator(drafters if speculates else [], self.costs, spec.can_undo)
        self.queue = RequestQueue(cache, settings.max_batch, spec.cached_drafter)
        self.computed_tokens = 0
        self._prefill = PrefillPlanner(spec, cache, self.costs)
        self._decoding = DecodePlanner(spec, cache, self.costs, self.speculator)
        self._time, self._can_undo = TimeSharing(), spec.can_undo
        self._open: ScheduledPass | None = None  # from its first `Sample` until the plan after its last
        self._next: ScheduledPass | None = None  # overlapped behind the open one
        self._began = 0.0  # when the device's time began to count for the open pass
        self._overlap_until = 0.0  # no pass is overlapped later than this, when other work is due
        self._events: list[RequestEvent] = []
        self._pressure, self._relief_at = Pressure.NORMAL, 0.0
        self._changed = False  # something has happened that may let sequences start or leave
        self._may_merge = False  # the queue has run since decoding batches were last merged

    @property
    def busy(self) -> bool:
        """Whether there is more to do at once."""
        return bool(self.cache.batches or self._changed)

    def add(self, request: Request) -> None:
        if not request.is_prefetch or self._prefill.prefetch_widths(len(request.prompt)):
            self.queue.add(request)
            self._changed = True

    def cancel(self, request_id: int) -> None:
        self._changed |= request_id in self.queue.requests
        self.queue.cancel(request_id)

    def set_budget(self, budget: int) -> None:
        """Ordinary steps work towards a lower one, and `cache.shrinking` is true until they reach it."""
        self.cache.set_budget(budget)
        self._changed = True

    def schedule(self, now: float, pressure: Pressure) -> Plan:
        """Sample the open pass again, or the one that was overlapped, or else start a new one."""
        plan: Plan = []
        self.cache.begin_step(plan, now)
        if self._open and self._open.resampling:
            return [*plan, self._open.resample()]
        self._close_pass(plan)
        if pressure != self._pressure or (pressure and now >= self._relief_at):
            self._relieve(plan, pressure, now)
        self._began = self._began or now
        self._open, self._next = self._next or self._start_work(plan, now), None
        if self._open:
            plan.append(self._open.sample())
            if now < self._overlap_until and not self._changed and not self.cache.shrinking:
                self._next = self._decoding.overlap(plan, self._open)
        return plan

    def _close_pass(self, plan: Plan) -> None:
        ended, self._open = self._open, None
        if ended and ended.has_drafts:
            plan.append(ended.commit(self._can_undo))
        elif ended and ended.shape.prefill:
            self.cache.save(plan, ended.batch, [each.start for each in ended.segments], ended.shape.width)

    def _relieve(self, plan: Plan, pressure: Pressure, now: float) -> None:
        self._changed |= pressure != self._pressure
        self._pressure, self._relief_at = pressure, now + _RELIEF_SECONDS
        if pressure:
            self.cache.relieve_pressure(plan, critical=pressure is Pressure.CRITICAL)

    def _start_work(self, plan: Plan, now: float) -> ScheduledPass | None:
        """Let sequences leave and start, then plan what is due: a pass, an image's encoding, or nothing."""
        if self._changed or self.cache.shrinking or any(batch.outgrown for batch in self.cache.batches):
            self._update_queue(plan, now)
        prefilling = [batch for batch in self.cache.batches if batch.prefilling]
        decoding = [batch for batch in self.cache.batches if batch not in prefilling]
        self._time.begin_step(prefilling, decoding, now)
        if self._time.prefill_seconds:
            return self._start_prefill(plan, prefilling, beside_streams=bool(decoding))
        return self._start_decode(plan, decoding, bool(prefilling), now) if decoding else None

    def _update_queue(self, plan: Plan, now: float) -> None:
        if self._pressure:
            self.queue.cancel(PREFETCH_ID)
        critical = self._pressure is Pressure.CRITICAL
        self.queue.update(plan, critical, now, self._events)
        if critical:
            self._relieve(plan, self._pressure, now)  # evicts what the preempted sequences have just saved
        self._changed, self._may_merge = False, True

    def _start_prefill(
        self, plan: Plan, prefilling: list[Batch], beside_streams: bool
    ) -> ScheduledPass | None:
        images, seconds = self.cache.images, self._time.prefill_seconds
        self._decoding.pause()
        batch = self._time.next_prefill(each for each in prefilling if images.can_prefill(each.sequences[0]))
        sequence = batch.sequences[0]
        if sequence.request.is_prefetch:
            if not (chunk := self._prefill.prefetch_chunk(plan, batch)):
                self.cancel(PREFETCH_ID)
            return chunk
        if images.encode_next(plan, sequence, seconds):
            return None
        return self._prefill.chunk(plan, batch, prefilling, seconds, beside_streams)

    def _start_decode(
        self, plan: Plan, decoding: list[Batch], prompts_wait: bool, now: float
    ) -> ScheduledPass:
        if self._may_merge:
            decoding = self._decoding.merge(plan, decoding)
            self._may_merge = any(batch.carried for batch in decoding)  # such a batch joins later
        batch = self._time.take_turn(decoding)
        seconds = self.costs.seconds(Shape(len(batch.sequences), 1, batch.context))
        self._overlap_until = self._time.overlap_deadline(prompts_wait, len(decoding) > 1, now, seconds)
        return self._decoding.step(plan, batch)

    def update(self, result: Result, now: float) -> list[RequestEvent]:
        """Record what the last plan gave. Returns the events for clients."""
        self.cache.record(result)
        self._changed |= bool(result.disk and (self.queue.num_waiting or self.cache.shrinking))
        self._began += result.other_seconds
        if result.encoded is not None:
            self._time.charge_prefill(now - self._began)
            self._began = now
            self.computed_tokens += 1  # so that the watchdog sees progress
        if self._open:
            self._open.record(result, now, self._events)
            if not self._open.resampling:
                self._end_pass(self._open, result, now)
        if not self.cache.batches:
            self._began = 0.0
        self._collect_failures()
        events, self._events = self._events, []
        return events

    def _end_pass(self, scheduled: ScheduledPass, result: Result, now: float) -> None:
        batch, shape = scheduled.batch, scheduled.shape
        seconds, self._began = now - self._began, now
        # The first step of an overlapped run launches two passes and the last launches none, so neither
        # takes the time of one pass.
        if scheduled.overlapped == bool(self._next):
            self.costs.observe(shape, seconds)
        self._changed |= shape.prefill or any(each.finished or each.overflowed for each in batch.sequences)
        self.computed_tokens += sum(len(segment.tokens) for segment in scheduled.segments) or shape.rows
        if not shape.prefill:
            self._time.charge_step(seconds)
            return
        self._time.charge_prefill(seconds)
        self.cache.workspace.record(shape.rows, shape.width, shape.context + shape.width, result.workspace)
        for each in batch.sequences:
            if not (each.finished or each.num_generated or each.request.is_prefetch):
                self._events.append(Progress(each.request.id, each.num_computed, each.usage.cached_tokens))

    def _collect_failures(self) -> None:
        for request, error in [(each, each.error) for each in self.queue.requests.values() if each.error]:
            self.cancel(request.id)
            if not request.is_prefetch:
                self._events.append(failure(request.id, error))

    def shut_down(self) -> Plan:
        """Save what is running, and write all that the disk lacks."""
        plan: Plan = []
        self._close_pass(plan)  # one that was to be sampled again ends as it stands
        self.queue.release(plan, set(self.cache.sequences))
        self.cache.flush(plan)
        return plan
