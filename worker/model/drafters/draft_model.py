"""A smaller model with the same vocabulary. It has a cache of its own, and prefills every token itself."""

import mlx.core as mx

from ...plan.footprint import Footprint
from ...plan.spec import ModelSpec
from ..kv.batch import BatchCache
from ..network import Network
from .drafter import Drafter, Pick


class DraftModel(Drafter):
    name = "draft_model"

    def __init__(self, target: Network, network: Network, spec: ModelSpec) -> None:
        if not network.abilities.can_undo:
            raise ValueError("its cache cannot undo a rejected draft")
        self.network = self._network = network
        self.module, self._footprint, self._logits_width = network.module, spec.footprint, target.logits_width

    def footprint_with(self, model: Footprint) -> Footprint:
        return model + self._footprint

    def draft(self, tokens: list[list[int]], depth: int, cache: BatchCache, pick: Pick) -> None:
        # Checkpoints with one tokenizer may pad their vocabularies to different sizes.
        stack, last = cache.stacks[1], self._network.logits_width - 1
        logits = self._network.prefill([[min(token, last) for token in row] for row in tokens], stack)
        if not depth:
            mx.eval(stack.arrays())
            return
        with stack.borrowed(depth):
            mx.async_eval(stack.arrays())
            drafts = pick(self._fit(logits))
            for _ in range(depth - 1):
                logits = self._network.forward(mx.minimum(drafts, last), stack)
                stack.commit([1] * len(tokens))
                drafts = pick(self._fit(logits))

    def _fit(self, logits: mx.array) -> mx.array:
        missing = self._logits_width - logits.shape[2]
        if missing > 0:
            return mx.pad(logits, [(0, 0), (0, 0), (0, missing)], constant_values=-mx.inf)
        return logits[:, :, : self._logits_width]
