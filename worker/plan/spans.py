"""Where images lie in a prompt. Positions and cache keys follow from that, so they are never stored."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct


class Layout(Struct, frozen=True):
    """What an image becomes: tiles of one size for the tower, and runs of image tokens in the prompt."""

    tiles: int
    height: int  # of a tile, in pixels
    width: int
    text: str  # replaces the template's placeholder. It has one image token for each run
    run_length: int
    runs: int = 1
    two_way: bool = False  # whether the tokens of a run attend to the later ones as well
    grid_width: int = 0  # in tokens, where the model gives them 3-D positions

    @property
    def tokens(self) -> int:
        return self.runs * self.run_length

    @property
    def position_shift(self) -> int:
        """With 3-D positions, an image takes up only as many as its longer side has tokens."""
        return max(self.grid_width, self.tokens // self.grid_width) - self.tokens if self.grid_width else 0


class PreparedImage(Struct, frozen=True):
    digest: bytes  # of the pixels that the tower is given
    layout: Layout
    source: str  # base64, kept in place of the far larger pixels
    low_detail: bool


class ImageSpan(Struct, frozen=True):
    digest: bytes
    layout: Layout
    starts: tuple[int, ...]  # of each run. Text tokens lie between the runs

    @property
    def start(self) -> int:
        return self.starts[0]

    @property
    def end(self) -> int:
        return self.starts[-1] + self.layout.run_length

    def overlaps(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The parts of runs between two positions: each one's start, end and first row of features."""
        length = self.layout.run_length
        for index, at in enumerate(self.starts):
            low, high = max(start, at), min(end, at + length)
            if low < high:
                yield low, high, index * length + low - at

    def positions(self, start: int, end: int) -> np.ndarray:
        """`[3, end - start]`: each token's time, row and column, before the shifts of earlier images."""
        indices = np.arange(start, end, dtype=np.int32)
        rows, columns = np.divmod(indices - self.start, self.layout.grid_width)
        inside = self.start + np.stack([0 * rows, rows, columns])
        after = indices + self.layout.position_shift
        return np.where(indices < self.start, indices, np.where(indices < self.end, inside, after))


def position_shift(spans: Sequence[ImageSpan], length: int) -> int:
    """A text token's position minus its index, after `length` tokens."""
    return sum(span.layout.position_shift for span in spans if span.end <= length)


def cache_keys(prompt: "array[int]", spans: Sequence[ImageSpan]) -> "array[int]":
    """The prompt up to its last image, with 31 bits of an image's digest in place of each image token.

    The top bit is set, so no text can spell them.
    """
    keys = prompt[: spans[-1].end if spans else 0]
    for span in spans:
        stream = hashlib.shake_128(span.digest).digest(4 * span.layout.tokens)
        bits = array("I", (np.frombuffer(stream, np.uint32) | np.uint32(1 << 31)).tobytes())
        for low, high, first in span.overlaps(0, len(keys)):
            keys[low:high] = bits[first : first + high - low]
    return keys
