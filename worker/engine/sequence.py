"""A request, and its sequences: one for each choice, from the queue to the last token."""

import math
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

import numpy as np

from ...protocol.errors import not_finite
from ...protocol.events import Channel, Delta, Finished, Logprob, Piece, Usage
from ...protocol.generation import Sent
from ..plan.blocks import BlockHashes
from ..plan.images import PromptImages
from ..plan.sampling import Logprobs, SampleRequest, SamplingParams
from ..plan.spans import ImageSpan, cache_keys
from ..plan.spec import NO_ADAPTER, AdapterSpec
from ..text.output.reply import Reply
from .speculation.prediction import Prediction

PREFETCH_ID = -1  # of the request that only fills the prefix cache, for a turn that no client has sent yet
_ids = count()


@dataclass(eq=False)
class Request:
    """What the choices of a request share. A choice becomes a `Sequence` only when it is next in line."""

    id: int
    prompt: "array[int]"
    max_length: int
    params: SamplingParams
    new_reply: Callable[[], Reply]
    token_bytes: Callable[[int], bytes]
    choices: int = 1
    boundaries: list[int] = field(default_factory=list)  # prefixes that later prompts are likely to share
    top_logprobs: int | None = None
    speculate: bool = True
    predicted: list[int] = field(default_factory=list)  # the reply that the client expects
    images: PromptImages = field(default_factory=PromptImages)
    traced: bool = False
    sibling: bool = False  # see `Generation`
    adapter: AdapterSpec = NO_ADAPTER
    unnumbered: "array[int]" = field(default_factory=lambda: array("I"))  # more text to draft from

    def __post_init__(self) -> None:
        self.cache_keys = cache_keys(self.prompt, self.images.spans)
        self.is_prefetch = self.id == PREFETCH_ID
        self.error: Exception | None = None
        # Written by the queue:
        self.arrival = 0  # its place in the order of arrival
        self.cancelled = False
        self.unstarted = deque(range(self.choices))
        self.waiting: deque[Sequence] = deque()  # next in line, preempted or resumed
        self.running: list[Sequence] = []

    def fail(self, error: Exception) -> None:
        """The scheduler reports the first error when the step ends."""
        self.error = self.error or error

    @property
    def aborted(self) -> bool:
        """Whether it was cancelled or has failed. All of its sequences then count as finished."""
        return self.cancelled or self.error is not None

    @property
    def num_waiting(self) -> int:
        return len(self.waiting) + len(self.unstarted)

    def waiting_lengths(self) -> list[int]:
        return [len(sequence.tokens) for sequence in self.waiting] + [len(self.prompt)] * len(self.unstarted)

    def ensure_sequence(self) -> "Sequence":
        """The sequence that is next in line, which is made now if it has not been."""
        if not self.waiting:
            self.waiting.append(Sequence(self, self.unstarted.popleft()))
        return self.waiting[0]

    def resume(self, sent: tuple[Sent, ...]) -> list["Sequence"]:
        """Replay what another worker had produced, if anything. Returns the sequences that this finishes."""
        resumed = [Sequence(self, choice) for choice, each in enumerate(sent) if each.tokens]
        for sequence in resumed:
            self.unstarted.remove(sequence.choice)
            tokens, confidences = sent[sequence.choice].tokens, sent[sequence.choice].confidences
            for token, confidence in zip(tokens, confidences or [0.0] * len(tokens), strict=True):
                if not sequence.finished:
                    sequence.append(token, confidence)
        self.waiting += [sequence for sequence in resumed if not sequence.finished]
        if self.num_waiting:
            self.ensure_sequence()  # so that a reply which cannot start is refused before it is accepted
        return [sequence for sequence in resumed if sequence.finished]

    @cached_property
    def distinct_prompt_tokens(self) -> bytes:
        return np.unique(self.prompt).tobytes()


class Sequence:
    def __init__(self, request: Request, choice: int) -> None:
        self.id = next(_ids)
        self.request = request
        self.choice = choice
        self.tokens = request.prompt[:]  # the prompt, then the reply; only ever appended to
        self.blocks = BlockHashes(self.tokens, request.cache_keys, request.adapter.digest)
        self.reply = request.new_reply()
        self.usage = Usage(prompt_tokens=len(self.tokens))
        self._complete = False  # its reply has ended

        self.num_computed = 0  # tokens in the model's cache
        self.num_carried = 0  # right tokens of a pass that was undone, which the next pass repeats
        self.num_draft_computed = 0  # tokens in the cache of a drafter that has its own
        self.overflowed = False  # then its row is spoilt, and must leave without being saved
        self.retry_at = 0  # its length at an overflow, where its next pass must be free of any row's drafts
        self.save_points: set[int] = set()  # lengths at which the cache manager will save it
        self.snapshot_at = 0  # the length of its latest snapshot, or of the prefix that it started from
        self.waiters: dict[Sequence, int] = {}  # queued sequences, and how much of its prefix each waits for
        self.started_at: float | None = None
        self.first_token_at: float | None = None

        self.prediction = Prediction(request.predicted) if request.predicted else None

        self.mask_is_steady = True  # its last two positions had the same mask
        self._mask: bytes | None = None
        self._mask_at = 0  # the length at which `_mask` was computed

        self._noise_stream = request.params.noise_stream(choice)
        asked = request.top_logprobs
        self._num_logprobs = (asked or 1) if self.reply.wants_confidence else asked

    def start(self, now: float) -> None:
        """It has been given a row, for the first time or after a preemption."""
        self.overflowed = False
        if self.started_at is None:
            self.started_at, self.usage.cached_tokens = now, min(self.num_computed, self.usage.prompt_tokens)

    def overflow(self, with_drafts: bool) -> None:
        """Its last pass gave no numbers. A draft may be to blame, so it is then preempted and drafts no more.

        No mask hides a NaN, so even the tokens before a draft that overflowed have to be computed again.
        """
        self.overflowed = True
        if with_drafts:
            self.request.speculate, self.retry_at = False, len(self.tokens)
        elif not self.finished:  # a finished sequence may still have a row, whose tokens go unused
            self.request.fail(not_finite("the model's output"))

    @property
    def finished(self) -> bool:
        """Whether it needs no more passes. A prefetch samples nothing, so it stops before its last token."""
        request = self.request
        return self._complete or request.aborted or (request.is_prefetch and self.num_uncomputed <= 1)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.usage.prompt_tokens

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed - self.num_carried

    @property
    def shortest_wait(self) -> int:
        """The tokens left before it, or a sequence that waits for its prefix, can give a token."""
        awaited = (len(waiter.tokens) for waiter, at in self.waiters.items() if at > self.num_computed)
        return min([len(self.tokens), *awaited]) - self.num_computed

    @property
    def remaining_images(self) -> list[ImageSpan]:
        """The images whose tokens it has not wholly prefilled."""
        return self.request.images.remaining(self.num_computed)

    @property
    def remaining(self) -> int:
        return self.request.max_length - len(self.tokens)

    def next_mask(self) -> bytes | None:
        """The tokens that may come next, computed once. A fault in a grammar ends only its own request."""
        if self._mask_at != len(self.tokens) and not self.finished:
            try:
                allowed = self.reply.allowed()
            except Exception as error:
                self.request.fail(error)
                return None
            mask = None if allowed is None else allowed.tobytes()
            self.mask_is_steady, self._mask, self._mask_at = mask == self._mask, mask, len(self.tokens)
        return self._mask

    def sample_request(self, mask: bytes | None, drafts: tuple[int, int] = (0, 0)) -> SampleRequest:
        """For the next token, or for the one after some drafts, as if those had been emitted."""
        params, drafted = self.request.params, drafts[1] - drafts[0]
        position = self.num_generated + drafted
        request = SampleRequest(params, self._noise_stream, position, mask, self._num_logprobs, drafts=drafts)
        if params.presence_penalty or params.frequency_penalty:
            request.output = self._output()
        if params.repetition_penalty != 1:
            if (window := params.repetition_window) is None:
                request.seen = self.request.distinct_prompt_tokens + self._output()
            else:
                request.seen = self.tokens[max(0, len(self.tokens) + drafted - window) :].tobytes()
        return request

    def _output(self) -> bytes:
        return self.tokens[self.usage.prompt_tokens :].tobytes()

    def new_delta(self) -> Delta:
        logprobs = None if self.request.top_logprobs is None else []
        confidences = [] if self.reply.wants_confidence else None
        raw = b"" if self.request.traced else None
        return Delta(self.request.id, self.choice, [], [], logprobs, confidences, raw)

    def emit(self, token: int, logprobs: Logprobs | None, delta: Delta) -> None:
        confidence = math.exp(logprobs.top[0][1]) if logprobs else 0.0
        delta.pieces += self.append(token, confidence)
        delta.tokens.append(token)
        if delta.raw is not None:
            delta.raw += self.request.token_bytes(token)
        if delta.confidences is not None:
            delta.confidences.append(confidence)
        if logprobs and delta.logprobs is not None:
            spell = self.request.token_bytes
            top = [(spell(other), value) for other, value in logprobs.top[: self.request.top_logprobs]]
            delta.logprobs.append(Logprob(spell(token), logprobs.sampled, top, self.reply.channel))

    def append(self, token: int, confidence: float) -> list[Piece]:
        self.tokens.append(token)
        pieces = self.reply.push(token, confidence)
        if self.prediction and self.reply.channel not in (None, Channel.REASONING):
            self.prediction.observe(token)
        if self.reply.finish is None and len(self.tokens) >= self.request.max_length:
            pieces = [*pieces, *self.reply.cut()]
        self._complete = self.reply.finish is not None
        return pieces

    def finish_event(self, now: float) -> Finished:
        assert self.reply.finish
        usage = self.usage
        usage.completion_tokens, usage.reasoning_tokens = self.num_generated, self.reply.reasoning_tokens
        usage.prompt_seconds = (self.first_token_at or now) - (self.started_at or now)
        usage.decode_seconds = now - (self.first_token_at or now)
        if self.prediction:
            usage.accepted_prediction_tokens = self.prediction.accepted
            usage.rejected_prediction_tokens = self.prediction.rejected
        return Finished(self.request.id, self.choice, self.reply.finish, self.reply.stop_string, usage)
