"""A smaller model with the same vocabulary. It has a cache of its own, and prefills every token itself."""

from pathlib import Path
from typing import Any

import mlx.core as mx

from ....protocol.commands import Load
from ...plan.footprint import Footprint
from ...text.prompt.checkpoint import same_vocabulary
from ..checkpoint import load_network
from ..kv.batch import BatchCache
from ..network import Network
from .drafter import Drafter, Pick


class DraftModel(Drafter):
    name = "draft_model"

    def __init__(self, target: Network, folder: Path, settings: Load) -> None:
        if not same_vocabulary(Path(settings.folder), folder, settings.trust_remote_code):
            raise ValueError(f"it has another vocabulary than {settings.folder}")
        self._network, spec = load_network(folder, settings)
        if not self._network.abilities.can_undo:
            raise ValueError("its cache cannot undo a rejected draft")
        self.network, self.module = self._network, self._network.module
        self._footprint = spec.footprint
        self._logits_width = target.logits_width

    def footprint_with(self, model: Footprint) -> Footprint:
        return model + self._footprint

    def weights_read(self) -> Any:
        return self.module.parameters()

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
