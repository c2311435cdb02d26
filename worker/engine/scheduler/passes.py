"""One pass, from its operations to its tokens. Prefill, decoding and drafts all take this path.

Each row computes its known tokens, then any drafts. The model samples after each draft as if it were right,
and a row emits tokens up to its first wrong one.

The mask for a position after a draft is known only once the tokens before it are emitted. Such a position is
sampled with a guess at the mask, and again with the real one if that could change the token. So no grammar or
router is ever rolled back.

A cache that cannot keep part of a pass is rewound to the start of it. The sequence then carries the tokens
that were right into its next pass.

Only this module advances a running sequence: its tokens, and its counts of computed and carried ones.
"""

from collections.abc import Iterator
from typing import Self

from ....protocol.events import RequestEvent
from ...plan.footprint import MAX_PASS_WIDTH
from ...plan.ops import Commit, Draft, Forward, OverlappedForward, Plan, Result, Sample, Segment
from ...plan.sampling import SampleRequest
from ..cache_manager import Batch, CacheManager
from ..sequence import Sequence
from .costs import Shape
from .speculator import Drafts


class ScheduledPass:
    def __init__(self, batch: Batch, shape: Shape, offers: Drafts, overlapped: bool = False) -> None:
        """An `overlapped` pass starts before the host has read the tokens that are its inputs."""
        self.batch, self.shape, self.overlapped = batch, shape, overlapped
        self.segments: list[Segment] = []
        self.resampling: list[int] = []  # the rows that wait to be sampled with their real masks
        self._offers = offers
        self._logits_width = 1 + max((depth for _, depth in offers.values()), default=0)
        self._guessed_masks: dict[int, bytes | None] = {}  # by row, for the positions after its drafts
        self._first: dict[int, int] = {}  # by sampled row, the index of its first sample
        self._kept = [1] * len(batch.sequences)  # by row, how many of its inputs were right
        self._samples = Result()

    @property
    def has_drafts(self) -> bool:
        return bool(self._offers)

    def forward(self, plan: Plan, counts: list[int], cached_drafter: str | None) -> Self:
        """Compute so many tokens of each row. `cached_drafter` keeps up with a prefill as it goes."""
        sequences = self.batch.sequences
        drafts = {row: offer.tokens[:depth] or depth for row, (offer, depth) in self._offers.items()}
        ends = [sequence.num_computed + count for sequence, count in zip(sequences, counts, strict=True)]
        if name := self.shape.drafter:
            tokens = [sequence.tokens[-1:].tolist() for sequence in sequences]
            requests = [each.sample_request(each.next_mask()) for each in sequences]
            depth = max(each for each in drafts.values() if isinstance(each, int))
            unseen = _advance_drafter(self.batch, ends) if name == cached_drafter else tokens
            plan.append(Draft(self.batch.id, name, unseen, depth, requests))
        elif cached_drafter and max(counts) > 1:
            plan.append(Draft(self.batch.id, cached_drafter, _advance_drafter(self.batch, ends), 0, []))
        for row, (sequence, end) in enumerate(zip(sequences, ends, strict=True)):
            start, images = sequence.num_computed, sequence.remaining_images if self.shape.prefill else ()
            image = images[0] if images and any(images[0].overlaps(start, end)) else None
            sequence.num_computed, sequence.num_carried = end, 0
            tokens = sequence.tokens[start:end].tolist()
            adapter = sequence.request.adapter.number
            self.segments.append(Segment(sequence.id, start, tokens, drafts.get(row, 0), image, adapter))
        plan.append(Forward(self.batch.id, self.segments))
        return self

    def forward_overlapped(self, plan: Plan) -> Self:
        """Compute the tokens that the plan has just sampled."""
        for sequence in self.batch.sequences:
            sequence.num_computed += 1
        plan.append(OverlappedForward(self.batch.id))
        return self

    def sample(self) -> Sample:
        cells, requests = [], []
        for row, sequence in enumerate(self.batch.sequences):
            if sequence.num_computed < len(sequence.tokens) or sequence.finished:
                continue
            self._first[row], cell = len(cells), row * self._logits_width
            cells.append(cell)
            requests.append(sequence.sample_request(sequence.next_mask()))
            if row in self._offers:
                cells += range(cell + 1, cell + 1 + self.segments[row].num_drafts)
                requests += self._after_drafts(row, cell + 1)
        return Sample(self.batch.id, cells, requests)

    def _after_drafts(self, row: int, start: int) -> Iterator[SampleRequest]:
        """Top-k, top-p and min-p act after the mask, so even a mask that allows a token can change it.

        In prose, and inside a string, the mask stays the same, so it is assumed to. Where it keeps changing,
        the sampler says which tokens are clear winners, which any mask that allows them would give.
        """
        sequence = self.batch.sequences[row]
        truncates, steady = sequence.request.params.truncates, sequence.mask_is_steady
        self._guessed_masks[row] = guess = sequence.next_mask() if truncates and steady else None
        for count in range(1, 1 + self.segments[row].num_drafts):
            request = sequence.sample_request(guess, (start, start + count))
            request.check_clear_winner = truncates and not steady
            yield request

    def resample(self) -> Sample:
        cells = [row * self._logits_width + self._kept[row] - 1 for row in self.resampling]
        sequences = [self.batch.sequences[row] for row in self.resampling]
        return Sample(self.batch.id, cells, [each.sample_request(each.next_mask()) for each in sequences])

    def record(self, result: Result, now: float, events: list[RequestEvent]) -> None:
        """Emit what was sampled. Afterwards, either the pass is `resampling` or it can be committed."""
        for row in result.overflowed:
            self.batch.sequences[row].overflow(self.has_drafts)
        resampled, self.resampling = self.resampling, []
        if not resampled:
            self._samples = result
        for index, row in enumerate(resampled):
            at = self._first[row] + self._kept[row] - 1
            self._samples.tokens[at] = result.tokens[index]
            if index in result.logprobs:
                self._samples.logprobs[at] = result.logprobs[index]
        for row in resampled or self._first:
            sequence = self.batch.sequences[row]
            if sequence.finished or sequence.overflowed:
                continue
            try:
                self._emit(row, sequence, now, events)
            except Exception as error:
                sequence.request.fail(error)

    def _emit(self, row: int, sequence: Sequence, now: float, events: list[RequestEvent]) -> None:
        """Emit a row's tokens up to its first wrong draft, or to one that must be sampled with its mask."""
        tokens, logprobs, first = self._samples.tokens, self._samples.logprobs, self._first[row]
        offer, depth = self._offers.get(row, (None, 0))
        drafts = (offer.tokens or self._samples.drafts[row]) if offer else []
        accepted, delta = self._kept[row] - 1, sequence.new_delta()
        while True:
            sequence.emit(token := tokens[first + accepted], logprobs.get(first + accepted), delta)
            if accepted == depth or token != drafts[accepted]:
                break
            accepted += 1
            if sequence.finished:
                break
            self._kept[row] += 1
            sequence.num_computed += 1
            mask = sequence.next_mask()
            if sequence.finished:
                return  # its grammar failed
            at = first + accepted
            clear_winner = not sequence.request.params.truncates or at in self._samples.clear_winners
            if mask != self._guessed_masks[row] and not _survives_mask(tokens[at], mask, clear_winner):
                self.resampling.append(row)
                break
        sequence.first_token_at = sequence.first_token_at or now
        if offer and row not in self.resampling[-1:]:
            drafted = min(depth, self._kept[row]) if sequence.finished else depth
            sequence.usage.drafted_tokens += drafted
            sequence.usage.accepted_drafts += accepted
            offer.drafter.learn(sequence, drafted, accepted)
        events.append(delta)
        if sequence.finished:
            events.append(sequence.finish_event(now))

    def commit(self, can_undo: bool) -> Commit:
        if can_undo:
            return Commit(self.batch.id, self._kept)
        (sequence,), (segment,) = self.batch.sequences, self.segments
        if self._kept[0] <= segment.num_drafts:
            sequence.num_computed, sequence.num_carried = segment.start, sequence.num_computed - segment.start
        return Commit(self.batch.id, [sequence.num_computed - segment.start])


def draft_lag(batch: Batch) -> int:
    """The most tokens that a row has in the model's cache and not in the drafter's."""
    return max([each.num_computed - each.num_draft_computed for each in batch.sequences])


def catch_up_drafter(plan: Plan, cache: CacheManager, batch: Batch, cached_drafter: str | None) -> None:
    """Run the drafter over the tokens that its cache lacks."""
    while cached_drafter and (lag := draft_lag(batch)):
        width = cache.workspace.widest_step(batch, min(lag, MAX_PASS_WIDTH))
        cache.workspace.reserve_step(plan, batch, width)
        ends = [min(each.num_computed, each.num_draft_computed + width) for each in batch.sequences]
        plan.append(Draft(batch.id, cached_drafter, _advance_drafter(batch, ends), 0, []))


def _advance_drafter(batch: Batch, ends: list[int]) -> list[list[int]]:
    """Count each row's tokens up to its end as in the drafter's cache, and return those that were not."""
    tokens = []
    for sequence, end in zip(batch.sequences, ends, strict=True):
        tokens.append(sequence.tokens[sequence.num_draft_computed : end].tolist())
        sequence.num_draft_computed = end
    return tokens


def _survives_mask(token: int, mask: bytes | None, clear_winner: bool) -> bool:
    """Whether this mask would give the same token. Any mask that allows a `clear_winner` does."""
    if mask is None:
        return clear_winner
    byte, bit = mask[token >> 3], 1 << (token & 7)
    if clear_winner:
        return bool(byte & bit)
    return byte == bit and mask.count(0) == len(mask) - 1  # it is the only one
