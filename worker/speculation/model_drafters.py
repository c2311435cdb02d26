"""Drafters that run a network. They sample with the row's own noise, so that sampling costs few drafts."""

from abc import abstractmethod
from collections.abc import Callable
from itertools import repeat
from operator import sub
from typing import Any

import mlx.core as mx

from ..cache.footprint import MAX_PASS_WIDTH
from ..engine.group import Group
from ..engine.row import Row
from ..model.mtp import MtpNetwork
from ..model.network import Network
from ..sampling.chain import sample
from ..sampling.draw import Draw
from .drafter import Drafter, compound

_ROW_LEARNING_RATE = 0.08
_SHARED_LEARNING_RATE = 0.02


class NetworkDrafter(Drafter):
    runs_a_model = True

    def __init__(self) -> None:
        self._usual_rate = 0.7

    def _rate(self, row: Row) -> float:
        return self._usual_rate if row.draft_rate is None else row.draft_rate

    def chances(self, row: Row, depth: int) -> list[float]:
        return compound(repeat(self._rate(row), depth))

    def learn(self, row: Row, drafted: int, accepted: int) -> None:
        rate = self._rate(row)
        for hit in [1] * accepted + [0] * (accepted < drafted):
            rate += _ROW_LEARNING_RATE * (hit - rate)
            self._usual_rate += _SHARED_LEARNING_RATE * (hit - self._usual_rate)
        row.draft_rate = rate

    def propose(self, group: Group, depths: dict[int, int]) -> dict[int, list[int]]:
        drafts: Any = mx.concatenate(self._draft(group, max(depths.values())), axis=1).tolist()
        return {place: drafts[place][:depth] for place, depth in depths.items()}

    @abstractmethod
    def _draft(self, group: Group, depth: int) -> list[mx.array]: ...

    def _unroll(
        self, group: Group, depth: int, logits: mx.array, advance: Callable[[mx.array], mx.array]
    ) -> list[mx.array]:
        drafts: list[mx.array] = []
        for ahead in range(depth):
            if ahead:
                logits = advance(drafts[-1])
            draws = [
                Draw(row.sampling, row.generated + ahead, (), None if ahead else row.reply.allowed())
                for row in group.rows
            ]
            drafts.append(sample(logits[:, -1], draws)[:, None])
            mx.async_eval(drafts[-1])
        return drafts


class MtpDrafter(NetworkDrafter):
    name = "mtp"

    def __init__(self, network: MtpNetwork) -> None:
        super().__init__()
        self._network = network

    def _draft(self, group: Group, depth: int) -> list[mx.array]:
        stack, hidden = self._network.head_stack(group.batch.stacks[0])

        def advance(tokens: mx.array) -> mx.array:
            nonlocal hidden
            logits, hidden = self._network.predict(tokens, hidden, stack)
            return logits

        return self._unroll(group, depth, advance(mx.array([row.tokens[-1:] for row in group.rows])), advance)


class DraftModelDrafter(NetworkDrafter):
    """Its cache falls behind while it is not used, and catches up in wide passes, which cost far less."""

    name = "draft_model"

    def __init__(self, network: Network, logits_width: int) -> None:
        super().__init__()
        self._network = network
        self._logits_width = logits_width

    def _unread(self, group: Group, ends: list[int]) -> list[list[int]]:
        # Checkpoints with one tokenizer may pad their vocabularies to different sizes.
        last = self._network.logits_width - 1
        spans = zip(group.rows, group.batch.stacks[1].lengths, ends, strict=True)
        return [[min(token, last) for token in row.tokens[start:end]] for row, start, end in spans]

    def lag(self, group: Group) -> int:
        return max(map(sub, self._targets(group), group.batch.stacks[1].lengths))

    def _targets(self, group: Group) -> list[int]:
        # A row that failed may have a token in the model's cache that it never recorded.
        return [
            min(length, len(row.tokens)) for length, row in zip(group.batch.lengths, group.rows, strict=True)
        ]

    def catch_up(self, group: Group, widest: int = MAX_PASS_WIDTH) -> None:
        """Read what the model has read."""
        stack = group.batch.stacks[1]
        while self.lag(group) > 0:
            width = min(widest, group.batch.capacity - max(stack.lengths))
            ends = [
                min(length, read + width)
                for length, read in zip(self._targets(group), stack.lengths, strict=True)
            ]
            self._network.read(self._unread(group, ends), stack)
            mx.eval(stack.arrays())

    def _draft(self, group: Group, depth: int) -> list[mx.array]:
        stack = group.batch.stacks[1]
        if max(stack.lengths) + self.lag(group) + 1 > group.batch.capacity:
            self.catch_up(group)
        unread = self._unread(group, [len(row.tokens) for row in group.rows])
        lasts = mx.array([len(tokens) - 1 for tokens in unread])[:, None, None]
        logits = mx.take_along_axis(self._network.read(unread, stack), lasts, axis=1)

        def advance(tokens: mx.array) -> mx.array:
            logits = self._network.forward(mx.minimum(tokens, self._network.logits_width - 1), stack)
            stack.commit([1] * len(group.rows))
            return self._fit(logits)

        with stack.borrowed(depth):
            mx.async_eval(stack.arrays())
            return self._unroll(group, depth, self._fit(logits), advance)

    def _fit(self, logits: mx.array) -> mx.array:
        missing = self._logits_width - logits.shape[2]
        if missing > 0:
            return mx.pad(logits, [(0, 0), (0, 0), (0, missing)], constant_values=-mx.inf)
        return logits[:, :, : self._logits_width]
