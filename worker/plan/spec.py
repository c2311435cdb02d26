"""All that the scheduler is told of a model and its machine. It is measured, and names neither."""

from dataclasses import dataclass
from enum import IntEnum

from .footprint import MAX_PASS_WIDTH, Footprint


class Pressure(IntEnum):
    """How short of memory the whole system is."""

    NORMAL = 0
    WARNING = 1  # cached prefixes give way
    CRITICAL = 2  # and only one sequence runs


@dataclass(frozen=True)
class DrafterSpec:
    """A drafter that runs a network."""

    name: str
    weight_share: float  # the weights that one of its steps reads, as a fraction of the model's
    has_cache: bool = False  # a cache that the model's passes do not write, so it must catch up
    block: bool = False  # it makes all of its drafts in one step
    max_depth: int = MAX_PASS_WIDTH - 1


@dataclass(frozen=True)
class AdapterSpec:
    number: int  # the runner's name for it
    digest: bytes  # of its content. Every block hash starts from it, which keeps its prefixes apart


NO_ADAPTER = AdapterSpec(0, b"")


@dataclass(frozen=True)
class ModelSpec:
    footprint: Footprint
    context: int
    # First guesses for the cost model:
    pass_seconds: float  # of the smallest pass
    attention_share: float  # what a token of context adds to a token's arithmetic, as a fraction
    can_batch: bool = True  # rows may share a pass
    can_group: bool = True  # and keep their keys in groups of like length, so none is padded to the longest
    can_undo: bool = True  # a row may keep fewer tokens than a pass is wide: drafts and padding
    can_rewind: bool = True  # a row that is alone may keep none of a pass, which also allows drafts
    can_select: bool = True  # a wide pass can compute the logits of its last tokens alone
    can_save: bool = True  # its caches can be copied into the prefix cache
    drafters: tuple[DrafterSpec, ...] = ()

    @property
    def cached_drafter(self) -> str | None:
        """The drafter with a cache of its own, which lies in each batch beside the model's."""
        return next((each.name for each in self.drafters if each.has_cache), None)
