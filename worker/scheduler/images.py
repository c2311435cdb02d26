"""Pictures on their way into prompts, and the memory that they take.

Always true:
- One picture is open at a time: it is encoded, unless its features are cached, and then read by one
  sequence's chunks. Other sequences stop before their pictures until it closes.
- While a running sequence has a picture ahead, `ledger.live` includes the tower and the most that any such
  picture needs. So opening one never waits for memory.
- Otherwise the tower and features are cached like prefixes, and give way to whatever needs their room.
"""

from collections.abc import Collection
from dataclasses import dataclass

from ..plan.ops import TOWER_KEY, Encode, EntryKey, Evict, StartEncoding, features_key
from ..plan.spans import ImageSpan
from .batches import Batch, Batches, image_bytes
from .index import Entry
from .ledger import Ledger, Tier
from .sequence import Sequence

_NEAR = 512  # tokens; so little text before a picture shares its chunk


@dataclass
class _OpenPicture:
    sequence: Sequence
    span: ImageSpan
    encoded: bool


class Images:
    def __init__(self, ledger: Ledger, batches: Batches) -> None:
        self.reserved = 0
        self.encoded = 0  # how many pictures have been through the tower
        self._ledger, self._batches = ledger, batches
        self._open: _OpenPicture | None = None
        self._tower_bytes = 0  # while the tower is loaded, and counted in `reserved`
        self._cached: dict[EntryKey, Entry] = {}

    def can_run(self, batch: Batch) -> bool:
        """False while it waits for another sequence's picture to close."""
        sequence = batch.sequences[0]
        return self.stop(sequence) > sequence.num_computed or not self._open or self._is_open(sequence)

    def plan_encoding(self, batch: Batch, seconds: float) -> bool:
        """Plan a slice of the tower's work, if the batch's next chunk needs that first."""
        sequence = batch.sequences[0]
        spans = sequence.spans_ahead
        if spans and not self._open and spans[0].start - sequence.num_computed < _NEAR:
            self._open_picture(sequence, spans[0])
        if needed := bool(self._open and self._is_open(sequence) and not self._open.encoded):
            self._ledger.plan.append(Encode(seconds))
        return needed

    def note_encoded(self) -> None:
        assert self._open
        self._open.encoded = True
        self.encoded += 1

    def stop(self, sequence: Sequence) -> int:
        """How far the sequence's next chunk may go: to the first picture that is not open for it."""
        closed = sequence.spans_ahead[1:] if self._is_open(sequence) else sequence.spans_ahead
        return max(closed[0].start, sequence.num_computed) if closed else len(sequence.tokens)

    def update(self, leaving: Collection[Sequence] = ()) -> None:
        """Call when sequences start, leave or have read a chunk."""
        ledger, opened = self._ledger, self._open
        running = [sequence for sequence in self._batches.sequences if sequence not in leaving]
        reserved = image_bytes(running)
        if not (reserved or self.reserved):
            return
        if reserved and not self.reserved:
            self._tower_bytes = self._take(TOWER_KEY)
        ledger.live += reserved - self.reserved
        self.reserved = reserved
        if opened and (opened.sequence not in running or opened.sequence.num_computed >= opened.span.end):
            self._open, key = None, features_key(opened.span.digest)
            if opened.encoded:
                self._keep(key, opened.sequence.request.images.costs[opened.span.digest].features)
            else:
                ledger.plan.append(Evict([key]))
        if not reserved and self._tower_bytes:
            self._keep(TOWER_KEY, self._tower_bytes)
            self._tower_bytes = 0
        ledger.make_room(0, Tier.PINNED)

    def _is_open(self, sequence: Sequence) -> bool:
        return self._open is not None and self._open.sequence is sequence

    def _open_picture(self, sequence: Sequence, span: ImageSpan) -> None:
        images = sequence.request.images
        self._open = _OpenPicture(sequence, span, encoded=bool(self._take(features_key(span.digest))))
        if not self._open.encoded:
            self._tower_bytes = images.costs[span.digest].tower
            self._ledger.plan.append(StartEncoding(images.by_digest[span.digest]))

    def _take(self, key: EntryKey) -> int:
        """Move what is cached into the reservation. Returns its size, or 0 if it is not cached."""
        entry = self._cached.pop(key, None)
        if not (entry and entry.in_memory):
            return 0
        self._ledger.release([entry])
        return entry.nbytes

    def _keep(self, key: EntryKey, nbytes: int) -> None:
        self._cached = {kept: entry for kept, entry in self._cached.items() if entry.in_memory}
        if self._ledger.make_room(nbytes):
            self._cached[key] = self._ledger.add_unindexed(key, nbytes)
        else:
            self._ledger.plan.append(Evict([key]))
