"""Holds every request, and alone moves sequences between waiting and running.

Always true:
- The request with the fewest running sequences starts first, and of those the oldest. Nothing overtakes one
  that waits for memory, or a large one would wait for ever.
- The oldest sibling has its place in that order, so that siblings never starve. The others yield theirs.
- A preempted sequence waits again and resumes from its tokens, so its reply is the same.
- A prefetch has the lowest priority: it runs only alone, and is dropped where another request would wait.
"""

import heapq
from collections import Counter
from functools import partial
from itertools import count, islice

from ....protocol.events import Progress, RequestEvent
from ...plan.ops import Plan
from ..cache_manager import WORTH_SHARING, Allocation, CacheManager
from ..sequence import PREFETCH_ID, Request, Sequence
from .passes import catch_up_drafter


class RequestQueue:
    def __init__(self, cache: CacheManager, max_batch: int, cached_drafter: str | None) -> None:
        self.requests: dict[int, Request] = {}  # every one that has not ended
        self.preemptions = 0
        self._blocked: Request | None = None  # the one that last found no slot or no memory
        self._cache, self._max_batch, self._cached_drafter = cache, max_batch, cached_drafter
        self._arrivals = count()

    @property
    def running(self) -> list[Sequence]:
        """Clients' sequences that hold a row and are not finished."""
        return [each for each in self._cache.sequences if not each.finished and not each.request.is_prefetch]

    @property
    def num_waiting(self) -> int:
        return sum(request.num_waiting for request in self.requests.values() if not request.is_prefetch)

    @property
    def memory_full(self) -> bool:
        """Whether a request that has a slot waits for memory."""
        return bool(self._blocked and self._blocked.num_waiting) and len(self.running) < self._max_batch

    @property
    def _oldest_sibling(self) -> Request | None:
        return next((request for request in self.requests.values() if request.sibling), None)

    def memory_demand(self) -> tuple[int, int]:
        requests = [each for each in self.requests.values() if not each.is_prefetch]
        requests.sort(key=partial(_priority, self._oldest_sibling))
        waiting = ((request, length) for request in requests for length in request.waiting_lengths())
        running = self.running
        return self._cache.demand(running, list(islice(waiting, max(0, self._max_batch - len(running)))))

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        if request.num_waiting:
            self.requests[request.id] = request

    def cancel(self, request_id: int) -> None:
        """Its running sequences now count as finished, and leave with the next `update`."""
        if request := self.requests.pop(request_id, None):
            for sequence in request.waiting:
                self._stop_waiting(sequence)
                self._cache.unpin_loaded(sequence)
            request.waiting.clear()
            request.unstarted.clear()
            request.cancelled = True

    def update(self, plan: Plan, only_one: bool, now: float, events: list[RequestEvent]) -> None:
        """Let the finished go, preempt what has overflowed or does not fit, and start what does."""
        slots = 1 if only_one else self._max_batch
        if len(self.requests) > 1:
            self.cancel(PREFETCH_ID)
        leaving = {each for each in self._cache.sequences if each.finished or each.overflowed}
        staying = [sequence for sequence in self._cache.sequences if sequence not in leaving]
        while staying and (len(staying) > slots or not self._cache.fits(without=leaving)):
            staying.remove(victim := _victim(staying))
            leaving.add(victim)
        self.release(plan, leaving)
        self._admit(plan, slots, now, events)
        # A request with many running choices gives up a slot to one with few, until they are within one.
        while self._blocked and (running := self._cache.sequences):
            if len((victim := _victim(running)).request.running) < len(self._blocked.running) + 2:
                break
            self.release(plan, {victim})
            self._admit(plan, slots, now, events)

    def release(self, plan: Plan, leaving: set[Sequence]) -> None:
        """Free these sequences' rows. Those that are not finished go back to the front of the queue."""
        for batch in self._cache.batches:
            if self._cache.caches_prefixes and not leaving.isdisjoint(batch.sequences):
                # A saved prefix includes the drafter's layers.
                catch_up_drafter(plan, self._cache, batch, self._cached_drafter)
        self._cache.free(plan, leaving)
        for sequence in sorted(leaving, key=lambda each: -each.choice):
            request = sequence.request
            request.running.remove(sequence)
            sequence.waiters.clear()
            if not sequence.finished and not request.is_prefetch:
                request.waiting.appendleft(sequence)
                self.preemptions += 1
            if not (request.running or request.num_waiting or request.aborted):
                del self.requests[request.id]

    def _admit(self, plan: Plan, slots: int, now: float, events: list[RequestEvent]) -> None:
        self._blocked = None
        free = slots - len(self._cache.sequences)
        waiting = (each for each in self.requests.values() if each.num_waiting and not each.error)
        priority = partial(_priority, self._oldest_sibling)
        heap = [(priority(request), request) for request in waiting]
        heapq.heapify(heap)
        while heap:
            _, request = heapq.heappop(heap)
            allocation = self._allocate(plan, request) if free > 0 else Allocation.NO_ROOM
            if allocation is Allocation.DONE:
                free -= 1
                self._start(request, now, events)
                if request.num_waiting:
                    heapq.heappush(heap, (priority(request), request))
            elif request.is_prefetch:
                self.cancel(request.id)
            elif allocation in (Allocation.NO_ROOM, Allocation.AWAITS_WRITES):
                self._blocked = request if allocation is Allocation.NO_ROOM else None
                return

    def _allocate(self, plan: Plan, request: Request) -> Allocation | None:
        """None if the request's next sequence waits for another's prefill, or could not be made."""
        try:
            sequence = request.ensure_sequence()
        except Exception as error:
            request.fail(error)
            return None
        if any(source.num_computed < source.waiters.get(sequence, 0) for source in self._cache.sequences):
            return None
        self._stop_waiting(sequence)
        match = self._cache.match(sequence)
        if self._cache.caches_prefixes and self._wait_for_prefix(sequence, match.length):
            return None
        return self._cache.allocate(plan, sequence, match)

    def _start(self, request: Request, now: float, events: list[RequestEvent]) -> None:
        request.running.append(sequence := request.waiting.popleft())
        first = sequence.started_at is None and not sequence.num_generated
        sequence.start(now)
        if first and not sequence.choice and not request.is_prefetch:  # later choices find the first's work
            events.append(Progress(request.id, sequence.num_computed, sequence.usage.cached_tokens))

    def _wait_for_prefix(self, waiter: Sequence, cached: int) -> bool:
        """If a running sequence is about to compute a prefix of this one, have it saved there, and wait."""
        best, source = cached + WORTH_SHARING, None
        uncached = waiter.blocks.packed(cached, best + 1)
        for other in self._cache.sequences:
            if other.num_uncomputed > 1 and other.blocks.packed(cached, best + 1).startswith(uncached):
                common = waiter.blocks.common_length(other.blocks)
                common = min(common, len(waiter.tokens) - 1, len(other.tokens) - 1)
                if common > max(best, other.num_computed):
                    best, source = common, other
        if not source:
            return False
        # A stop that is planned just before that point will do, and saves a pass.
        earliest = max(best - WORTH_SHARING, source.num_computed)
        length = max((at for at in source.save_points if earliest < at <= best), default=best)
        self._cache.save_at(source, length)
        source.waiters[waiter] = length
        return True

    def _stop_waiting(self, waiter: Sequence) -> None:
        for source in self._cache.sequences:
            source.waiters.pop(waiter, None)


def _priority(oldest_sibling: Request | None, request: Request) -> tuple[int, bool, int]:
    yields = request.sibling and request is not oldest_sibling
    return len(request.running), yields, request.arrival


def _victim(running: list[Sequence]) -> Sequence:
    """The sequence to preempt: the last choice of the request that has the most running, or of the newest."""
    counts = Counter(sequence.request for sequence in running)
    return max(running, key=lambda each: (counts[each.request], each.request.arrival, each.choice))
