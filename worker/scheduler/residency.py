"""Which sequences hold memory and a slot: they start, they are preempted, and they leave.

A preempted sequence goes back to the queue, and resumes from its tokens, so its reply is the same.
"""

from collections import Counter
from collections.abc import Callable
from itertools import chain, islice

from ...protocol.events import Progress, RequestEvent
from ..plan.budget import least_workspace
from ..plan.footprint import capacity_for
from ..plan.spec import ModelSpec
from ..speculation.ngram import NgramLookup
from .admission import Admission
from .batches import Batches, needed_capacity
from .images import Images
from .ledger import Ledger, Tier
from .prefixes import Prefixes
from .sequence import Request, Sequence
from .workspace import WorkspaceModel

_WANTED_CHUNK = 1024  # tokens; the pool is asked for room to prefill this many at a time


class Residency:
    def __init__(
        self,
        spec: ModelSpec,
        ledger: Ledger,
        batches: Batches,
        workspace: WorkspaceModel,
        prefix_cache: bool,
        fail: Callable[[Request, Exception], None],
    ) -> None:
        footprint = spec.footprint
        self.prefixes = Prefixes(footprint, spec.context, ledger, batches) if prefix_cache else None
        self.queue = Admission(footprint, ledger, batches, workspace, prefix_cache)
        self.images = Images(ledger, batches)
        self.preemptions = 0
        self._fail = fail
        self._footprint, self._ledger, self._batches, self._workspace = footprint, ledger, batches, workspace

    def update(self, slots: int, now: float, events: list[RequestEvent]) -> None:
        """Let the finished go, preempt what does not fit, and start what does."""
        running = self._batches.sequences
        leaving = {sequence for sequence in running if sequence.finished}
        limit = self._ledger.budget - self._footprint.weight_bytes
        while len(running) > len(leaving) and (
            len(running) - len(leaving) > slots or self._batches.least_bytes(leaving) > limit
        ):
            leaving.add(_victim([sequence for sequence in running if sequence not in leaving]))
        self.release(leaving)
        while True:
            for sequence, match in self.queue.admit(slots - len(self._batches.sequences), self._fail):
                if self.prefixes:
                    self.prefixes.started(sequence, match)
                self.images.update()
                self._note_start(sequence, match.length, now, events)
            # A request with many choices gives a slot to one with few.
            blocked, running = self.queue.blocked, self._batches.sequences
            if not blocked or not running:
                return
            if len((victim := _victim(running)).request.running) < len(blocked.running) + 2:
                return
            self.release({victim})

    def _note_start(self, sequence: Sequence, cached: int, now: float, events: list[RequestEvent]) -> None:
        request = sequence.request
        if request.ngrams:
            sequence.lookup = NgramLookup(sequence.tokens, request.ngrams)
        if sequence.started_at is None:
            sequence.started_at = now
            sequence.usage.cached_tokens = min(cached, sequence.usage.prompt_tokens)
            if not sequence.choice and not sequence.num_generated:  # later choices only find the first's work
                events.append(Progress(request.id, cached, sequence.usage.cached_tokens))

    def release(self, leaving: set[Sequence]) -> None:
        """Save these sequences' caches and free them. The others get room for their next step."""
        batches, ledger = self._batches, self._ledger
        resizing = []
        for batch in list(batches.all):
            rows = [row for row, sequence in enumerate(batch.sequences) if sequence in leaving]
            staying = [sequence for sequence in batch.sequences if sequence not in leaving]
            if rows and self.prefixes:
                batches.catch_up(batch)
                for row in rows:
                    self.prefixes.leaving(batch, row, last=not staying and row == rows[-1])
            if staying:
                size = len(staying) * self._footprint.row_bytes(needed_capacity(staying))
                resizing.append((size - batches.nbytes(batch), batch, staying))
            elif batch in batches.all:
                batches.free(batch, may_park=bool(self.prefixes))
        self.images.update(leaving)
        growth = sum(max(0, more) for more, _, _ in resizing)
        spare = ledger.room >= 2 * (growth + batches.reserve)
        for _, batch, staying in sorted(resizing, key=lambda each: each[0]):  # those that shrink go first
            batches.resize(batch, staying, spare)
        ledger.make_room(0, Tier.PINNED)
        for sequence in sorted(leaving, key=lambda each: -each.choice):
            self._left(sequence)

    def _left(self, sequence: Sequence) -> None:
        request = sequence.request
        request.running.remove(sequence)
        sequence.lookup, sequence.num_computed = None, 0
        if not sequence.finished:
            request.waiting.appendleft(sequence)
            self.preemptions += 1
        self.forget_if_ended(request)

    def forget_if_ended(self, request: Request) -> None:
        if not request.running and not request.num_waiting:
            self.queue.requests.pop(request.id, None)

    def demand(self, slots: int) -> tuple[int, int]:
        """The least budget that preempts nobody or starts somebody, and one that runs everybody well."""
        footprint, running = self._footprint, self._batches.sequences
        finished = {sequence for sequence in running if sequence.finished}
        requests = self.queue.waiting()
        for_images = [request.images.nbytes() for request in requests[:slots]]
        queued = chain.from_iterable(request.waiting_lengths() for request in requests)
        waiting = list(islice(queued, max(0, slots - len(running) + len(finished))))
        live = self._batches.least_bytes(finished)
        needed = min(live, self._ledger.budget - footprint.weight_bytes)
        if waiting and not live:
            capacity = capacity_for(waiting[0])
            needed = footprint.row_bytes(capacity) + least_workspace(footprint, 1, capacity) + for_images[0]
        lengths = [len(sequence.tokens) for sequence in running if not sequence.finished] + waiting
        prompts = [len(s.tokens) for s in running if s.num_uncomputed > 1 and not s.finished] + waiting
        longest = max(prompts, default=0)
        wanted = live + sum(footprint.row_bytes(capacity_for(length)) for length in waiting)
        wanted += max([0, *(nbytes - self.images.reserved for nbytes in for_images)])
        wanted += sum(map(footprint.snapshot_bytes, lengths)) if footprint.needs_snapshots else 0
        if prompts:
            chunk = self._workspace.chunk_bytes(1, min(longest, _WANTED_CHUNK), longest)
            wanted += max(chunk, least_workspace(footprint, 1, capacity_for(longest)))
        return footprint.weight_bytes + needed, footprint.weight_bytes + wanted


def _victim(running: list[Sequence]) -> Sequence:
    """The last choice of the request that has the most here, or of the newest."""
    counts = Counter(sequence.request for sequence in running)
    return max(running, key=lambda each: (counts[each.request], each.request.arrival, each.choice))
