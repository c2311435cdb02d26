"""A prompt's images, with what each will take in memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .spans import ImageSpan, PreparedImage


class ImageCost(NamedTuple):
    tower: int  # its weights, which all images share
    features: int
    workspace: int  # to encode it, or for the one chunk that must prefill it whole


@dataclass(frozen=True)
class PromptImages:
    spans: tuple[ImageSpan, ...] = ()
    by_digest: dict[bytes, PreparedImage] = field(default_factory=dict)
    costs: dict[bytes, ImageCost] = field(default_factory=dict)  # also by digest

    def remaining(self, length: int) -> list[ImageSpan]:
        """Those that are not wholly within the first `length` tokens."""
        return [span for span in self.spans if span.end > length]

    def nbytes(self, length: int = 0) -> int:
        """The most that any of those takes at once."""
        return max([sum(self.costs[span.digest]) for span in self.remaining(length)], default=0)
