"""The memory of the vision tower and of the features that it makes of images.

Always true:
- One image is open at a time: it is encoded, unless its features are cached, and then one sequence prefills
  its tokens. Other sequences stop before their images until it closes.
- While a running sequence has an image left, live memory includes the tower and the most that any such image
  needs. So opening one never waits for memory.
- Otherwise the tower and features are cached like prefixes, and give way to whatever needs their room.
"""

from dataclasses import dataclass

from ....protocol.errors import RequestError
from ...plan.ops import TOWER_KEY, Encode, EntryKey, Evict, Plan, Result, features_key
from ...plan.spans import ImageSpan
from ..sequence import Sequence
from .batches import image_bytes
from .ledger import Ledger, Tier

_NEAR = 512  # tokens; an image this near opens early, so that the text before it needs no pass of its own


@dataclass
class _OpenImage:
    sequence: Sequence
    span: ImageSpan
    encoded: bool


class EncoderCache:
    def __init__(self, ledger: Ledger) -> None:
        self.reserved = 0
        self._ledger = ledger
        self._open: _OpenImage | None = None
        self._tower_bytes = 0  # while the tower is loaded, and counted in `reserved`

    def can_prefill(self, sequence: Sequence) -> bool:
        """False while it waits for another sequence's image to close."""
        return self.next_stop(sequence) > sequence.num_computed or not self._open or self._is_open(sequence)

    def next_stop(self, sequence: Sequence) -> int:
        """How far the sequence's next chunk may go: to the first image that is not open for it."""
        closed = sequence.remaining_images[1:] if self._is_open(sequence) else sequence.remaining_images
        return max(closed[0].start, sequence.num_computed) if closed else len(sequence.tokens)

    def _is_open(self, sequence: Sequence) -> bool:
        return self._open is not None and self._open.sequence is sequence

    def encode_next(self, plan: Plan, sequence: Sequence, seconds: float) -> bool:
        """Open the sequence's next image if it is near, and run the tower. False if there is no need to."""
        spans, images = sequence.remaining_images, sequence.request.images
        if not self._open and spans and spans[0].start - sequence.num_computed < _NEAR:
            cached = self._take(features_key(spans[0].digest))
            self._open = _OpenImage(sequence, spans[0], encoded=bool(cached))
        if not self._open or self._open.sequence is not sequence or self._open.encoded:
            return False
        self._tower_bytes = images.costs[spans[0].digest].tower
        plan.append(Encode(images.by_digest[spans[0].digest], seconds))
        return True

    def record(self, result: Result) -> None:
        """Take in what an `Encode` of the open image gave."""
        assert self._open
        if result.encode_error:
            self._open.sequence.request.fail(RequestError(*result.encode_error))
        elif result.encoded:
            self._open.encoded = True

    def reserve(self, plan: Plan, running: list[Sequence]) -> None:
        """Fit the reservation to these sequences, and close the open image if they are done with it."""
        ledger, opened, reserved = self._ledger, self._open, image_bytes(running)
        if not (reserved or self.reserved):
            return
        if reserved and not self.reserved:
            self._tower_bytes = self._take(TOWER_KEY)
        ledger.charge(reserved - self.reserved)
        self.reserved = reserved
        if opened and (opened.sequence not in running or opened.sequence.num_computed >= opened.span.end):
            self._open, key = None, features_key(opened.span.digest)
            if opened.encoded:
                self._keep(plan, key, opened.sequence.request.images.costs[opened.span.digest].features)
            else:
                plan.append(Evict([key]))
        if not reserved and self._tower_bytes:
            self._keep(plan, TOWER_KEY, self._tower_bytes)
            self._tower_bytes = 0
        ledger.make_room(plan, 0, Tier.PINNED)

    def _take(self, key: EntryKey) -> int:
        """Move a cached entry into the reservation. Returns its size, or 0 if it is not cached."""
        if not (entry := self._ledger.index.get(key)):
            return 0
        self._ledger.release([entry])
        return entry.nbytes

    def _keep(self, plan: Plan, key: EntryKey, nbytes: int) -> None:
        """Move something from the reservation to the cached entries, or free it if they have no room."""
        if self._ledger.make_room(plan, nbytes):
            self._ledger.add(plan, key, nbytes)
        else:
            plan.append(Evict([key]))
