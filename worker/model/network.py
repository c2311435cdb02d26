"""A loaded model, with the kinds of cache that its layers need."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import mlx.core as mx

from ..plan.footprint import capacity_for
from .hooks.caches import bundled, native_caches
from .hooks.opaque import OpaqueCache
from .hooks.parts import ModelParts
from .hooks.taps import HiddenStates, tapped
from .kv.batch import BatchCache, Stack
from .kv.layer import BidirectionalMask, LayerCache


class Abilities(NamedTuple):
    """What the load-time checks allow."""

    final_norm: str | None = None  # its name in the decoder; hidden states are read and dropped there
    can_batch: bool = False  # rows may share a pass
    can_undo: bool = False  # a pass may keep only some of its tokens
    can_rewind: bool = False  # a pass may keep none of its tokens
    can_save: bool = False  # a row can be restored from its spans and its snapshot
    can_group: bool = False  # rows that share a pass may keep their keys in groups (`kv/grouped.py`)


class PassObserver(ABC):
    """Reads the hidden states of every pass, and keeps what it needs in layer caches after the model's."""

    layers: list[LayerCache]
    taps: Sequence[int] = ()  # the model's layers whose outputs it reads
    decoder_layers: Sequence[Any] = ()  # its own that are of the model's kind, and take the same positions

    @abstractmethod
    def observe(self, tokens: mx.array, hidden: HiddenStates, caches: list[Any]) -> None:
        """`caches` are its own layers, opened for the pass."""


@dataclass
class Network:
    parts: ModelParts
    cache_template: list[LayerCache]  # empty; every batch's layer caches are made from these
    logits_width: int
    abilities: Abilities
    # For each cache that the model takes: how many layer caches it bundles, or 0 if it is one.
    bundles: list[int]
    observers: tuple[PassObserver, ...] = ()
    image_refusal: str | None = None  # why a model that was made to read images cannot

    @property
    def module(self) -> Any:
        return self.parts.module

    @property
    def opaque(self) -> bool:
        return isinstance(self.cache_template[0], OpaqueCache)

    @property
    def num_own_layers(self) -> int:
        """How many of the layer caches are the model's. The observers' come after them."""
        return len(self.cache_template) - sum(len(observer.layers) for observer in self.observers)

    def with_observer(self, observer: PassObserver) -> "Network":
        template = [*self.cache_template, *observer.layers]
        return replace(self, cache_template=template, observers=(*self.observers, observer))

    def forward(self, tokens: mx.array, stack: Stack, tentative: bool = False) -> mx.array:
        """Lazy logits `[rows, width, vocabulary]`. The caller commits the stack.

        A plain step is queued behind one that still runs, so the device is busy while the host builds it. A
        pass with drafts is not, and experts soon fill Metal's queue, which is limited in bytes. So those two
        start their first layers early.
        """
        early = tentative or self.parts.has_experts
        return self.run(tokens, stack.open(tokens.shape[1], tentative=tentative, launch_early=early), None)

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
        own = [bundled(flat, size) for size in self.bundles]
        if not (norm := self.abilities.final_norm) or (last is None and not self.observers):
            logits = self.module(tokens, cache=own)
            return logits if last is None else mx.take_along_axis(logits, last, axis=1)
        taps = {index for observer in self.observers for index in observer.taps}
        with tapped(self.parts, norm, last, taps, observed=bool(self.observers)) as hidden:
            logits = self.module(tokens, cache=own)
        for observer in self.observers:
            observer.observe(tokens, hidden, list(islice(flat, len(observer.layers))))
        return logits

    def scratch_cache(self, length: int) -> BatchCache:
        cache = BatchCache.restore([self.cache_template], 0, capacity_for(length))
        mx.eval(cache.arrays())
        return cache


def opaque_network(parts: ModelParts, logits_width: int, abilities: Abilities) -> Network:
    """A network that runs on the model's own caches."""
    template: list[LayerCache] = [OpaqueCache(each) for each in native_caches(parts.module)]
    return Network(parts, template, logits_width, abilities, bundles=[0] * len(template))


def padded(tokens: list[list[int]]) -> mx.array:
    """Repeats each row's last token. Another might overflow float16, and no mask hides a NaN."""
    width = max(map(len, tokens))
    return mx.array([row + (row[-1:] or [0]) * (width - len(row)) for row in tokens])
