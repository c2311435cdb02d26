"""The one interface of drafters that run a network. A drafter gives logits, and the runner samples them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ....protocol.stamps import Stamps
from ...plan.footprint import MAX_PASS_WIDTH, Footprint
from ..kv.batch import BatchCache
from ..network import Network

# From logits `[rows, count, vocabulary]` to each row's next `count` drafts, which it also keeps.
Pick = Callable[[mx.array], mx.array]


class Drafter(ABC):
    name: str
    module: Any  # its weights
    stamps: Stamps  # of its files, from before they were read
    network: Network | None = None  # if it has a cache of its own, which is then each batch's second stack
    block = False  # it makes all of its drafts in one step
    max_depth = MAX_PASS_WIDTH - 1

    @abstractmethod
    def footprint_with(self, model: Footprint) -> Footprint:
        """What the model and it take together."""

    def weights_read(self) -> Any:
        """The arrays that one of its steps reads, with any that it borrows from the model."""
        return self.module.parameters()

    @abstractmethod
    def draft(self, tokens: list[list[int]], depth: int, cache: BatchCache, pick: Pick) -> None:
        """Pick `depth` drafts. `tokens` are those of each row that are not yet in its cache."""

    def skip(self, cache: BatchCache) -> None:
        """The model's last pass will not be sampled, so no drafts will follow it."""
        return
