"""The queue. A row leaves it when its prompt fits in memory, with as much of it restored as the cache has."""

import time
from collections.abc import Iterator, Sequence

from ...protocol.events import Progress, RequestEvent
from ..cache.batch import Batch
from ..cache.footprint import capacity_for
from ..cache.index import Entry, Match
from ..cache.prefix import Loss, PrefixCache, held, hold
from ..model.loading import Model
from .group import Group
from .memory import Memory
from .row import Row
from .saving import Saver, hold_snapshot

_WORTH_SHARING = 24  # tokens; fewer cost less to compute again than a pass that stops at them
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 1024, 16384  # tokens between snapshots in a long prompt
_SNAPSHOT_SHARE = 4  # such snapshots add about a quarter to the size of a prefix


class Admission:
    def __init__(
        self, model: Model, prefixes: PrefixCache, memory: Memory, saver: Saver, events: list[RequestEvent]
    ) -> None:
        self.waiting: list[Row] = []
        self._model = model
        self._prefixes = prefixes
        self._memory = memory
        self._saver = saver
        self._events = events
        self._following: dict[Row, tuple[Group, int]] = {}  # waits for that group to reach that length
        self._fetched: dict[Row, list[Entry]] = {}  # held until the row is admitted
        self._fetching: set[Row] = set()
        footprint = model.footprint
        tokens_per_snapshot = footprint.snapshot_bytes(model.context) // max(1, footprint.token_bytes)
        self._interval = min(
            max(_SNAPSHOT_SHARE * tokens_per_snapshot, _SHORTEST_INTERVAL), _LONGEST_INTERVAL
        )

    def remove(self, row: Row) -> None:
        self.waiting.remove(row)
        self._following.pop(row, None)
        hold(self._fetched.pop(row, []), -1)

    def waiting_bytes(self, rows: int) -> int:
        return sum(map(self._row_bytes, self.waiting[:rows]))

    def admit(self, prefilling: Sequence[Group], slots: int) -> Iterator[Group]:
        """Groups of one row, in order of arrival. The caller adds each to `prefilling` as it comes."""
        for row in list(self.waiting):
            if not slots:
                return
            if row in self._fetching or self._still_follows(row, prefilling):
                continue
            nbytes = self._row_bytes(row)
            live = self._memory.live_bytes
            if live + nbytes > (self._memory.room if live else self._memory.budget.room):
                return  # later rows must not overtake, or a large one would wait for ever
            match = self._match(row)
            if self._follow(row, match, prefilling):
                continue
            with held(match.entries):
                group = self._start(row, match, nbytes, alone=not live)
            if group:
                self.remove(row)
                slots -= 1
                yield group
            elif row not in self._fetching:
                return

    def _row_bytes(self, row: Row) -> int:
        return self._memory.group_bytes(1, capacity_for(len(row.tokens)))

    def _match(self, row: Row) -> Match:
        # The last token is always run, for its logits.
        return self._prefixes.index.match(row.trail, len(row.tokens) - 1)

    def _still_follows(self, row: Row, prefilling: Sequence[Group]) -> bool:
        leader, length = self._following.get(row, (None, 0))
        return leader in prefilling and leader is not None and leader.longest < length

    def _follow(self, row: Row, match: Match, prefilling: Sequence[Group]) -> bool:
        """Wait for a row that is about to compute a prefix of this one, and have it stop there."""
        if not self._saver.enabled:
            return False
        best, leader = match.length + _WORTH_SHARING, None
        for group in prefilling:
            other = group.rows[0]
            common = min(row.trail.common_length(other.trail), len(row.tokens) - 1, len(other.tokens) - 1)
            if common > max(best, group.longest):
                best, leader = common, group
        if leader:
            leader.rows[0].checkpoints.add(best)
            self._following[row] = (leader, best)
        return leader is not None

    def _start(self, row: Row, match: Match, nbytes: int, alone: bool) -> Group | None:
        grant, on_disk = self._memory.grant, [entry for entry in match.entries if entry.stored is None]
        if on_disk:
            to_read = sum(entry.nbytes for entry in self._prefixes.unread(on_disk))
            if not any(entry.unwritten for entry in on_disk) and grant(to_read, alone=alone):
                self._fetch(row, match, on_disk)
                return None
        elif grant(nbytes, alone=alone):
            return self._restore(row, match, move=False)
        elif not any(entry.unwritten for entry in match.spans):
            # No room for a copy: the blocks move into the row, and come back when it leaves.
            more = nbytes - sum(entry.nbytes for entry in match.spans)
            if grant(more, alone=alone):
                return self._restore(row, match, move=True)
        if not alone or not self._prefixes.settled:
            return None
        if self._fetched:  # what was read for later rows must not cost this one its prefix
            while self._fetched:
                hold(self._fetched.popitem()[1], -1)
            return self._start(row, match, nbytes, alone)
        grant(nbytes, Loss.HELD, alone=True)  # nothing else will ever free memory
        return self._restore(row, Match(), move=False)

    def _fetch(self, row: Row, match: Match, on_disk: list[Entry]) -> None:
        hold(self._fetched.pop(row, []), -1)
        self._fetched[row] = match.entries
        hold(match.entries)
        self._fetching.add(row)
        self._prefixes.fetch(on_disk, lambda: self._fetching.discard(row))

    def _restore(self, row: Row, match: Match, move: bool) -> Group:
        self._prefixes.use(match.entries)
        batch = Batch.blank(self._model.blueprints, [match.length], capacity_for(len(row.tokens)))
        snapshot = match.snapshot.stored if match.snapshot else None
        if move:
            spans = [[list(layer) for layer in self._prefixes.release(entry)] for entry in match.spans]
        else:
            spans = [entry.stored for entry in match.spans]
        batch.restore(spans, snapshot, consume=move)
        if row.started is None:
            row.started = time.perf_counter()
            row.usage.cached_tokens = min(match.length, row.usage.prompt_tokens)
            if not row.choice and not row.generated:  # later choices only find the first one's work
                self._events.append(Progress(row.request, match.length, row.usage.cached_tokens))
        if self._saver.enabled and self._model.footprint.needs_snapshots:
            hold_snapshot(row, match.snapshot)
            row.checkpoints.update(range(self._interval, len(row.tokens) - 1, self._interval))
            if match.shared >= match.length + _WORTH_SHARING:
                row.checkpoints.add(match.shared)  # where one prompt branched off, another may
        return Group([row], batch)
