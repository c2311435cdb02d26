"""A loaded model, with the kinds of cache that its layers need."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList

from ..cache.batch import Batch, Stack
from ..cache.footprint import capacity_for
from ..cache.layer import Layer
from ..cache.opaque import OpaqueCache


@dataclass
class Network:
    module: Any  # one of mlx-lm's model classes
    blueprint: list[Layer]
    logits_width: int
    can_undo: bool  # whether a pass may keep only some of its tokens
    can_batch: bool = field(default=False, kw_only=True)  # whether rows may share a pass
    # For each cache that the model takes: how many layers of the blueprint it bundles, or 0 if it is one.
    bundles: tuple[int, ...] = field(default=(), kw_only=True)

    @property
    def opaque(self) -> bool:
        return isinstance(self.blueprint[0], OpaqueCache)

    def forward(self, tokens: mx.array, stack: Stack, tentative: bool = False) -> mx.array:
        """Lazy logits `[rows, width, vocabulary]`. The caller commits the stack."""
        caches = stack.open(tokens.shape[1], tentative)
        if any(self.bundles):
            flat = iter(caches)
            caches = [CacheList(*islice(flat, size)) if size else next(flat) for size in self.bundles]
        return self.module(tokens, cache=caches)

    def read(self, tokens: list[list[int]], stack: Stack) -> mx.array:
        """Add each row's tokens to the stack. The logits cost nothing unless they are evaluated."""
        counts = [len(row) for row in tokens]
        logits = self.forward(padded(tokens), stack, tentative=min(counts) < max(counts))
        stack.commit(counts)
        return logits

    def scratch_batch(self, length: int) -> Batch:
        batch = Batch.blank([self.blueprint], [0], capacity_for(length))
        batch.restore([], None)
        return batch


def padded(tokens: list[list[int]]) -> mx.array:
    width = max(map(len, tokens))
    return mx.array([row + [0] * (width - len(row)) for row in tokens])
