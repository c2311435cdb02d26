"""The engine loop. Each row is in one place: the queue, a prefill group of its own, or a decoding group."""

from ...protocol.commands import Load
from ...protocol.events import RequestEvent
from ..cache.footprint import MAX_PASS_WIDTH, capacity_for
from ..cache.prefix import Loss, PrefixCache
from ..link import failure
from ..model.loading import Model
from ..model.mtp import MtpNetwork
from ..speculation.drafter import Drafter, ForcedDrafter, LookupDrafter, PredictionDrafter
from ..speculation.model_drafters import DraftModelDrafter, MtpDrafter
from ..speculation.speculator import Speculator
from .admission import Admission
from .budget import Budget
from .decode import Decoder
from .group import Group
from .memory import Memory
from .prefill import Prefiller, unread
from .row import Row
from .saving import Saver, hold_snapshot
from .scheduler import Shape, plan_merges


def _drafters(model: Model, draft: DraftModelDrafter | None) -> list[Drafter]:
    drafters: list[Drafter] = [ForcedDrafter(), PredictionDrafter(), LookupDrafter()]
    if isinstance(model.network, MtpNetwork):
        drafters.append(MtpDrafter(model.network))
    return [*drafters, draft] if draft else drafters


class Engine:
    def __init__(self, model: Model, settings: Load, budget: Budget, prefixes: PrefixCache) -> None:
        self.events: list[RequestEvent] = []
        self.prefilling: list[Group] = []
        self.decoding: list[Group] = []
        self.preemptions = self._decoded_tokens = 0
        self.memory = Memory(budget, settings.wire_memory, prefixes, lambda: self.prefilling + self.decoding)
        self._model = model
        self._max_batch = settings.max_batch
        self._regroup = False
        self._crowded_at = -1  # the room at the last preemption; admitting again would only repeat it
        self._draft = DraftModelDrafter(model.draft, model.network.logits_width) if model.draft else None
        speculate = settings.speculation and model.network.can_undo
        self.speculator = Speculator(_drafters(model, self._draft) if speculate else [])
        self._saver = Saver(prefixes, self.memory, settings.prefix_cache and not model.network.opaque)
        self.queue = Admission(model, prefixes, self.memory, self._saver, self.events)
        self._prefiller = Prefiller(model, self._draft, self.memory, self._saver, self.events)
        self._decoder = Decoder(model.network, self.speculator, self.events, self.fail)

    @property
    def running(self) -> list[Row]:
        return [row for group in self.prefilling + self.decoding for row in group.rows]

    def cancel(self, request: int) -> None:
        for row in [row for row in self.queue.waiting if row.request == request]:
            self.queue.remove(row)
        for row in self.running:
            row.done = row.done or row.request == request

    def fail(self, request: int, error: Exception) -> None:
        self.cancel(request)
        self.events.append(failure(request, error))

    def step(self) -> bool:
        """Returns whether there is more to do at once."""
        for group in self.prefilling + self.decoding:
            if done := [row for row in group.rows if row.done]:
                self._retire(group, done)
                self._crowded_at = -1
        self._relieve_pressure()
        if self.queue.waiting and (self.memory.room > self._crowded_at or not self.running):
            for group in self.queue.admit(self.prefilling, self._max_batch - len(self.running)):
                self.prefilling.append(group)
        if self.prefilling:
            self._prefill()
        if self._regroup:
            self._merge_groups()
        # Groups share time, not steps, so that short rows are not held to the pace of a long one.
        by_time = sorted(self.decoding, key=lambda group: group.clock)
        for group in by_time if self.prefilling else by_time[:1]:
            self._decode(group)
        return bool(self.prefilling or self.decoding or by_time)

    @property
    def computed_tokens(self) -> int:
        return self._prefiller.computed_tokens + self._decoded_tokens

    def save_running_rows(self) -> None:
        for group in self.prefilling + self.decoding:
            self._retire(group, group.rows)

    def memory_demand(self) -> tuple[int, int]:
        """The budgets that it needs and wants."""
        live, total_for = self.memory.live_bytes, self.memory.budget.total_for
        waiting = self.queue.waiting_bytes(self._max_batch - len(self.running))
        return total_for(live or self.queue.waiting_bytes(1)), total_for(live + waiting)

    def _prefill(self) -> None:
        self._prefiller.run(self.prefilling, self.decoding)
        for group in [group for group in self.prefilling if not unread(group)]:
            group.clock = min((other.clock for other in self.decoding), default=0.0)
            self.prefilling.remove(group)
            self.decoding.append(group)
            self._regroup = True

    def _decode(self, group: Group) -> None:
        if not self._grow(group):
            return
        rows, footprint = len(group.rows), self._model.footprint
        spare_tokens = self.memory.workspace // (rows * footprint.decode_token_bytes(group.batch.capacity))
        widest = min(MAX_PASS_WIDTH, 1 + spare_tokens)
        if self._draft and self._draft.lag(group) >= widest:
            self._draft.catch_up(group, widest)
        undisturbed = len(self.decoding) == 1 and not (self.prefilling or self._regroup)
        self._decoded_tokens += rows
        self._decoder.step(group, widest, may_run_ahead=undisturbed and spare_tokens > 0)

    def _merge_groups(self) -> None:
        if not self._model.can_batch or any(group.ahead is not None for group in self.decoding):
            self._regroup = self._model.can_batch
            return
        self._regroup = False
        groups, footprint = list(self.decoding), self._model.footprint
        shapes = [Shape(len(group.rows), group.longest) for group in groups]
        for merge in plan_merges(shapes, footprint.token_bytes, footprint.weight_bytes):
            parts = [groups[index] for index in merge]
            size, capacity = self.memory.group_bytes, capacity_for(max(part.longest for part in parts))
            padding = sum(size(len(p.rows), capacity) - size(len(p.rows), p.batch.capacity) for p in parts)
            if self.memory.grant(max(0, padding)):
                self.decoding[:] = [group for group in self.decoding if group not in parts]
                self.decoding.append(Group.merged(parts))

    def _grow(self, group: Group) -> bool:
        """See that the group has room for another pass. False if it had to give way."""
        while group in self.decoding and capacity_for(group.longest) > group.batch.capacity:
            places = list(range(len(group.rows)))
            if self.memory.grant(self._growth(group, places), Loss.HELD, alone=len(self.running) == 1):
                group.keep_only(places)
            else:
                self._preempt()
        return group in self.decoding

    def _relieve_pressure(self) -> None:
        """After the budget shrank, or other programs took the memory."""
        self.memory.watch_system()
        # With no row running, the next one is alone, and keeps the prefix that was just read for it.
        alone = bool(self.queue.waiting) and not self.running
        while not self.memory.grant(0, Loss.HELD, alone) and self.running:
            room = self.memory.room if len(self.running) > 1 else self.memory.budget.room
            if self.memory.live_bytes <= room:
                return  # the excess is a read from the disk, which cannot be stopped
            self._preempt()

    def _preempt(self) -> None:
        """Send the newest row back to the queue. It resumes from its tokens, so its reply is the same."""
        row = max(self.running, key=lambda row: row.arrived)
        self._requeue(row)
        self._retire(next(group for group in self.prefilling + self.decoding if row in group.rows), [row])

    def _requeue(self, row: Row) -> None:
        if not row.done:
            self.queue.waiting.insert(0, row)
            self.preemptions += 1
            self._crowded_at = self.memory.room

    def _retire(self, group: Group, rows: list[Row]) -> None:
        if self._draft and self._saver.enabled:
            self._draft.catch_up(group)
        staying = [place for place, row in enumerate(group.rows) if row not in rows]
        # The rows that stay are sized anew, and may be due to grow by more than those that leave give back.
        while staying and self._growth(group, staying) > max(0, self.memory.room - self.memory.live_bytes):
            staying.remove(newest := max(staying, key=lambda place: group.rows[place].arrived))
            rows = [*rows, group.rows[newest]]
            self._requeue(group.rows[newest])
        for row in rows:
            last = not staying and row is rows[-1]
            if last:
                (self.prefilling if group in self.prefilling else self.decoding).remove(group)
            self._saver.save(group, group.rows.index(row), spent=last)
            hold_snapshot(row, None)
        if staying:
            self.memory.grant(max(0, self._growth(group, staying)), Loss.HELD)
            group.keep_only(staying)
        self._regroup = len(self.decoding) > 1

    def _growth(self, group: Group, places: list[int]) -> int:
        """How much more memory the group takes once it is rebuilt with only these rows."""
        size, capacity = self.memory.group_bytes, capacity_for(max(group.batch.lengths[p] for p in places))
        return size(len(places), capacity) - size(len(group.rows), group.batch.capacity)
