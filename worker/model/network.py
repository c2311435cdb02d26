"""A loaded model, with the kinds of cache that its layers need."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from ..cache.batch import BatchCache, Stack
from ..cache.layer import BidirectionalMask, LayerCache
from ..cache.opaque import OpaqueCache
from ..plan.footprint import capacity_for
from .taps import PassObserver, tapped


@dataclass
class Network:
    module: Any  # one of mlx-lm's model classes
    cache_template: list[LayerCache]
    logits_width: int
    can_undo: bool  # whether a pass may keep only some of its tokens
    can_batch: bool = field(default=False, kw_only=True)  # whether rows may share a pass
    # For each cache that the model takes: how many layer caches it bundles, or 0 if it is one.
    bundles: tuple[int, ...] = field(default=(), kw_only=True)
    # The module that holds the norm before the output layer, and its name there.
    final_norm: tuple[Any, str] | None = field(default=None, kw_only=True)
    observers: tuple[PassObserver, ...] = field(
        default=(), kw_only=True
    )  # their layers end the cache_template

    @property
    def opaque(self) -> bool:
        return isinstance(self.cache_template[0], OpaqueCache)

    @cached_property
    def _has_experts(self) -> bool:
        return any(isinstance(each, SwitchGLU | SwitchMLP) for each in self.module.modules())

    def with_observer(self, observer: PassObserver) -> "Network":
        return replace(
            self,
            cache_template=[*self.cache_template, *observer.layers],
            observers=(*self.observers, observer),
        )

    def forward(self, tokens: mx.array, stack: Stack, tentative: bool = False) -> mx.array:
        """Lazy logits `[rows, width, vocabulary]`. The caller commits the stack.

        Unless they hold drafts, the tokens come from a pass that still runs, so the device is not idle. With
        experts it soon would be: Metal's queue is limited in bytes, and a layer counts all of its experts.
        """
        early = tentative or self._has_experts
        return self.run(tokens, stack.open(tokens.shape[1], tentative, launch_early=early), None)

    def prefill(
        self, tokens: list[list[int]], stack: Stack, bidirectional: BidirectionalMask | None = None
    ) -> mx.array:
        """Add each row's tokens to the stack. Returns lazy logits `[rows, 1, vocabulary]` after its last."""
        counts = [len(row) for row in tokens]
        width = max(counts)
        uneven = counts if min(counts) < width else None
        caches = stack.open(width, counts=uneven, bidirectional=bidirectional, launch_early=True)
        last = mx.array([max(0, count - 1) for count in counts])[:, None, None] if width > 1 else None
        logits = self.run(padded(tokens), caches, last)
        stack.commit(counts)
        return logits

    def run(self, tokens: mx.array, caches: list[Any], last: mx.array | None) -> mx.array:
        """Logits after every token, or only after the one that `last` names in each row."""
        flat = iter(caches)
        own = list(islice(flat, len(caches) - sum(len(observer.layers) for observer in self.observers)))
        if self.final_norm is None or (last is None and not self.observers):
            logits = self.module(tokens, cache=self._bundled(own))
            return logits if last is None else mx.take_along_axis(logits, last, axis=1)
        with tapped(*self.final_norm, last, self.observers) as hidden:
            logits = self.module(tokens, cache=self._bundled(own))
        for observer in self.observers:
            observer.observe(tokens, hidden, list(islice(flat, len(observer.layers))))
        return logits

    def _bundled(self, caches: list[Any]) -> list[Any]:
        if not any(self.bundles):
            return caches
        flat = iter(caches)
        return [CacheList(*islice(flat, size)) if size else next(flat) for size in self.bundles]

    def scratch_cache(self, length: int) -> BatchCache:
        cache = BatchCache.restore([self.cache_template], 0, capacity_for(length))
        mx.eval(cache.arrays())
        return cache


def padded(tokens: list[list[int]]) -> mx.array:
    width = max(map(len, tokens))
    return mx.array([row + [0] * (width - len(row)) for row in tokens])
