"""Drafters that run a network. They sample with the row's own noise, so that sampling costs few drafts."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import mlx.core as mx
from msgspec.structs import replace

from ..cache.batch import BatchCache
from ..model.loading import Model
from ..model.mtp import MtpNetwork
from ..model.network import Network
from ..plan.ops import Draft
from ..sampling.chain import sample


class Proposer(ABC):
    @abstractmethod
    def propose(self, op: Draft, cache: BatchCache) -> mx.array | None:
        """Lazy drafts `[rows, depth]`, or None if it was only to catch up."""


def proposers(model: Model) -> dict[str, Proposer]:
    """By the names in the model's spec."""
    if isinstance(model.network, MtpNetwork):
        return {"mtp": MtpProposer(model.network)}
    return {"draft_model": DraftModelProposer(model.draft, model.network.logits_width)} if model.draft else {}


def _unroll(op: Draft, logits: mx.array, advance: Callable[[mx.array], mx.array]) -> mx.array:
    """Sample `op.depth` tokens one after the other. Only the first one's mask is known."""
    drafts: list[mx.array] = []
    requests = op.requests
    for ahead in range(op.depth):
        if ahead:
            logits = advance(drafts[-1])
            requests = [replace(each, position=each.position + 1, mask=None) for each in requests]
        drafts.append(sample(logits[:, -1], requests, mx.array([]))[:, None])
        mx.async_eval(drafts[-1])
    return mx.concatenate(drafts, axis=1)


class MtpProposer(Proposer):
    def __init__(self, network: MtpNetwork) -> None:
        self._network = network

    def propose(self, op: Draft, cache: BatchCache) -> mx.array:
        stack, hidden = self._network.head_stack(cache.stacks[0])

        def advance(tokens: mx.array) -> mx.array:
            nonlocal hidden
            logits, hidden = self._network.predict(tokens, hidden, stack)
            return logits

        return _unroll(op, advance(mx.array(op.tokens)), advance)


class DraftModelProposer(Proposer):
    def __init__(self, network: Network, logits_width: int) -> None:
        self._network = network
        self._logits_width = logits_width

    def propose(self, op: Draft, cache: BatchCache) -> mx.array | None:
        # Checkpoints with one tokenizer may pad their vocabularies to different sizes.
        stack, last = cache.stacks[1], self._network.logits_width - 1
        logits = self._network.read([[min(token, last) for token in row] for row in op.tokens], stack)
        if not op.depth:
            mx.eval(stack.arrays())
            return None

        def advance(tokens: mx.array) -> mx.array:
            logits = self._network.forward(mx.minimum(tokens, last), stack)
            stack.commit([1] * len(op.tokens))
            return self._fit(logits)

        with stack.borrowed(op.depth):
            mx.async_eval(stack.arrays())
            return _unroll(op, self._fit(logits), advance)

    def _fit(self, logits: mx.array) -> mx.array:
        missing = self._logits_width - logits.shape[2]
        if missing > 0:
            return mx.pad(logits, [(0, 0), (0, 0), (0, missing)], constant_values=-mx.inf)
        return logits[:, :, : self._logits_width]
