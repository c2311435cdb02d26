"""The queue. A sequence leaves it when a slot and memory are free, with as much restored as the cache has.

The request with the fewest running sequences goes first, and of those the oldest. Nothing overtakes one that
waits for memory, or a large one would wait for ever.
"""

import heapq
from collections.abc import Callable, Iterator
from enum import Enum, auto

from ..plan.budget import least_workspace
from ..plan.footprint import Footprint, capacity_for
from .batches import Batches, image_bytes, needed_capacity, roomy_capacity
from .index import Entry, Match
from .ledger import Ledger, Tier
from .prefixes import WORTH_SHARING
from .sequence import Request, Sequence
from .workspace import WorkspaceModel

_FAIR_CHUNK = 256  # tokens; more sequences are not let in if they would squeeze a prefill below this


class _Outcome(Enum):
    STARTED = auto()
    AWAITS_PREFIX = auto()  # from the disk or another sequence; others may pass
    AWAITS_DISK = auto()  # which is about to free memory
    NO_ROOM = auto()


def _turn(request: Request) -> tuple[int, int]:
    return len(request.running), request.arrival


class Admission:
    def __init__(
        self, footprint: Footprint, ledger: Ledger, batches: Batches, workspace: WorkspaceModel, share: bool
    ) -> None:
        self.requests: dict[int, Request] = {}  # every one that has not ended
        self.blocked: Request | None = None  # the one that last found no slot or no memory
        self._footprint, self._ledger, self._batches, self._workspace = footprint, ledger, batches, workspace
        self._share = share  # whether there is a prefix cache
        self._following: dict[Sequence, tuple[Sequence, int]] = {}  # waits for that one to reach that length
        self._fetched: dict[Sequence, list[Entry]] = {}  # pinned until the sequence starts

    def waiting(self) -> list[Request]:
        return sorted((request for request in self.requests.values() if request.num_waiting), key=_turn)

    def drop(self, request: Request) -> None:
        for sequence in request.waiting:
            self._forget(sequence)
        request.waiting.clear()
        request.unstarted.clear()

    def _forget(self, sequence: Sequence) -> None:
        self._following.pop(sequence, None)
        self._ledger.unpin(self._fetched.pop(sequence, []))

    def admit(
        self, slots: int, fail: Callable[[Request, Exception], None]
    ) -> Iterator[tuple[Sequence, Match]]:
        """Start sequences, each in a batch of its own."""
        self.blocked = None
        queue = [(_turn(request), request) for request in self.waiting()]
        while queue:
            _, request = heapq.heappop(queue)
            if slots <= 0:
                self.blocked = request
                return
            try:
                sequence = request.next_sequence()
            except Exception as error:
                fail(request, error)
                continue
            outcome, match = self._try(sequence)
            if outcome is _Outcome.STARTED:
                slots -= 1
                request.running.append(request.waiting.popleft())
                self._forget(sequence)
                yield sequence, match
                if request.num_waiting:
                    heapq.heappush(queue, (_turn(request), request))
            elif outcome is not _Outcome.AWAITS_PREFIX:
                self.blocked = request if outcome is _Outcome.NO_ROOM else None
                return

    def _try(self, sequence: Sequence) -> tuple[_Outcome, Match]:
        """Start the sequence, or say what it waits for. One that is alone starts even without its prefix."""
        ledger, footprint = self._ledger, self._footprint
        leader, length = self._following.get(sequence, (None, 0))
        if leader and leader in leader.request.running and leader.num_computed < length:
            return _Outcome.AWAITS_PREFIX, Match()
        # The last token is always run, for its logits.
        match = ledger.index.match(sequence.blocks, len(sequence.tokens) - 1)
        if self._share and self._follow(sequence, match):
            return _Outcome.AWAITS_PREFIX, match

        row_bytes = footprint.row_bytes(capacity_for(len(sequence.tokens)))
        if for_images := sequence.request.images.nbytes(match.length):
            row_bytes += max(0, for_images - image_bytes(self._batches.sequences))
        if ledger.room < row_bytes + self._headroom(sequence, match):
            self._batches.trim()
        if ledger.room < (nbytes := row_bytes + self._headroom(sequence, match)):
            return _Outcome.NO_ROOM, match
        with ledger.pinning(match.entries):
            if outcome := self._start(sequence, match, nbytes):
                return outcome, match
        if ledger.disk_busy:
            return _Outcome.AWAITS_DISK, match
        if self._batches.all:
            return _Outcome.NO_ROOM, match
        if self._fetched:  # what was read for later sequences must not cost this one its prefix
            while self._fetched:
                ledger.unpin(self._fetched.popitem()[1])
            return self._try(sequence)
        ledger.make_room(nbytes, Tier.PINNED)  # nothing else will ever free memory
        self._batches.restore(sequence, Match(), move=False)
        return _Outcome.STARTED, Match()

    def _headroom(self, sequence: Sequence, match: Match) -> int:
        """The workspace that must be left once the sequence runs."""
        nbytes = least_workspace(self._footprint, 1, capacity_for(len(sequence.tokens)))
        if not (running := self._batches.sequences):
            return nbytes
        prompts = [(len(s.tokens), s.num_uncomputed) for s in running if s.num_uncomputed > 1]
        length, unread = max([*prompts, (len(sequence.tokens), len(sequence.tokens) - match.length)])
        chunk = self._workspace.chunk_bytes(1, min(unread, _FAIR_CHUNK), length)
        return max(nbytes, self._batches.reserve, chunk)

    def _follow(self, sequence: Sequence, match: Match) -> bool:
        """Wait for a sequence that is about to compute a prefix of this one, and have it saved there."""
        best, leader = match.length + WORTH_SHARING, None
        ahead = sequence.blocks.packed(match.length, best + 1)
        for other in self._batches.sequences:
            if other.num_uncomputed > 1 and other.blocks.packed(match.length, best + 1).startswith(ahead):
                common = sequence.blocks.common_length(other.blocks)
                common = min(common, len(sequence.tokens) - 1, len(other.tokens) - 1)
                if common > max(best, other.num_computed):
                    best, leader = common, other
        if not leader:
            return False
        earliest = max(best - WORTH_SHARING, leader.num_computed)
        length = max((at for at in leader.checkpoints if earliest < at <= best), default=best)
        leader.checkpoints.add(length)
        own = len(sequence.tokens)
        leader.followers[length] = min(own, leader.followers.get(length, own))
        self._following[sequence] = leader, length
        return True

    def _start(self, sequence: Sequence, match: Match, nbytes: int) -> _Outcome | None:
        """Restore the match, or start to read it. None if there is no room for either."""
        ledger = self._ledger
        if absent := [entry for entry in match.entries if not entry.in_memory]:
            unread = [entry for entry in absent if not entry.reading and not entry.writing]
            if not ledger.make_room(sum(entry.nbytes for entry in unread) + self._batches.reserve):
                return None
            if unread:
                ledger.read(unread)
            ledger.unpin(self._fetched.get(sequence, []))
            self._fetched[sequence] = match.entries
            ledger.pin(match.entries)
            return _Outcome.AWAITS_PREFIX
        row_bytes = self._footprint.row_bytes
        own = row_bytes(needed_capacity([sequence]))
        if self._batches.unpark(sequence, match, nbytes - own, ledger.make_room):
            return _Outcome.STARTED
        if move := not ledger.make_room(nbytes):
            # No room for a copy: the blocks move into the sequence, and come back when it leaves.
            more = nbytes - sum(entry.nbytes for entry in match.spans)
            if any(entry.writing for entry in match.spans) or not ledger.make_room(more):
                return None
        # Without room to grow, the whole row would be copied again a few tokens into the reply.
        growth = row_bytes(roomy_capacity([sequence])) - own
        spare = not move and ledger.make_room_if_ample(nbytes + growth)
        self._batches.restore(sequence, match, move, spare)
        return _Outcome.STARTED
