"""A prompt's pictures, with what each will take in memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .spans import ImageSpan, Picture


class ImageCost(NamedTuple):
    tower: int  # its weights, which all pictures share
    features: int
    workspace: int  # to encode it, or for the one chunk that must read it whole


@dataclass(frozen=True)
class PromptImages:
    spans: tuple[ImageSpan, ...] = ()
    pictures: dict[bytes, Picture] = field(default_factory=dict)  # by digest, as are the costs
    costs: dict[bytes, ImageCost] = field(default_factory=dict)

    def ahead(self, length: int) -> list[ImageSpan]:
        """Those that are not wholly within the first `length` tokens."""
        return [span for span in self.spans if span.end > length]

    def nbytes(self, length: int = 0) -> int:
        """The most that any of those takes at once."""
        return max([sum(self.costs[span.digest]) for span in self.ahead(length)], default=0)
