"""One choice of one request, from the queue to its last token."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...protocol.events import Channel, Delta, Finished, Logprob, Piece, Usage
from ..cache.index import Entry, Trail
from ..output.reply import Reply
from ..sampling.settings import RowSampling
from ..speculation.lookup import Lookup
from ..speculation.prediction import Prediction

if TYPE_CHECKING:
    from ..sampling.picks import Odds


@dataclass(eq=False)
class Row:
    request: int
    choice: int
    tokens: list[int]  # the prompt, then the reply; only ever appended to
    max_length: int
    reply: Reply
    sampling: RowSampling
    top_logprobs: int | None
    token_bytes: Callable[[int], bytes]
    checkpoints: set[int]  # lengths at which prefill stops, so that the prefix cache can keep them
    lookup: Lookup | None  # None where speculation is off
    prediction: Prediction | None

    draft_rate: float | None = None  # how often a model drafter is right about this row
    snapshot: Entry | None = None  # held for the next turn while this one runs
    arrived: float = field(default_factory=time.perf_counter)
    started: float | None = None
    first_token_at: float | None = None
    done: bool = False

    def __post_init__(self) -> None:
        self.usage = Usage(prompt_tokens=len(self.tokens))
        self.trail = Trail(self.tokens)
        self.speculate = self.lookup is not None
        # How many likeliest tokens a step must report with each sample; None for no odds at all.
        self.alternatives = self.top_logprobs
        if self.reply.wants_confidence:
            self.alternatives = self.top_logprobs or 1

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.usage.prompt_tokens

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.tokens)

    def new_delta(self) -> Delta:
        logprobs = None if self.top_logprobs is None else []
        return Delta(self.request, self.choice, [], [], logprobs, [] if self.reply.wants_confidence else None)

    def emit(self, token: int, odds: "Odds | None", delta: Delta) -> None:
        confidence = math.exp(odds.top[0][1]) if odds else 0.0
        delta.tokens.append(token)
        delta.pieces += self.append(token, confidence)
        if delta.confidences is not None:
            delta.confidences.append(confidence)
        if odds and delta.logprobs is not None:
            top = [(self.token_bytes(other), value) for other, value in odds.top[: self.top_logprobs]]
            delta.logprobs.append(Logprob(self.token_bytes(token), odds.chosen, top, self.reply.channel))

    def append(self, token: int, confidence: float) -> list[Piece]:
        self.tokens.append(token)
        pieces = self.reply.push(token, confidence)
        self.sampling.observe(token)
        if self.lookup:
            self.lookup.observe()
        if self.prediction and self.reply.channel not in (None, Channel.REASONING):
            self.prediction.observe(token)
        if self.reply.finish is None and len(self.tokens) >= self.max_length:
            pieces = [*pieces, *self.reply.cut()]
        self.done = self.reply.finish is not None
        return pieces

    def finished(self) -> Finished:
        assert self.reply.finish
        usage, now = self.usage, time.perf_counter()
        usage.completion_tokens, usage.reasoning_tokens = self.generated, self.reply.reasoning_tokens
        usage.prompt_seconds = (self.first_token_at or now) - (self.started or now)
        usage.decode_seconds = now - (self.first_token_at or now)
        if self.prediction:
            usage.accepted_prediction_tokens = self.prediction.accepted
            usage.rejected_prediction_tokens = self.prediction.rejected
        return Finished(self.request, self.choice, self.reply.finish, self.reply.stop_string, usage)
