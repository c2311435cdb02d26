"""Where pictures lie in a prompt. Positions and cache keys follow from that, so they are never stored."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct


class Layout(Struct, frozen=True):
    """What a picture becomes: tiles of one size for the tower, and runs of image tokens in the prompt."""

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


class Picture(Struct, frozen=True):
    digest: bytes  # of the pixels that the tower is given
    layout: Layout
    source: str  # base64, kept in place of the far larger pixels
    low_detail: bool


class ImageSpan(Struct, frozen=True):
    picture: Picture
    starts: tuple[int, ...]  # of each run. Text tokens lie between the runs

    @property
    def start(self) -> int:
        return self.starts[0]

    @property
    def end(self) -> int:
        return self.starts[-1] + self.picture.layout.run_length

    def overlaps(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The parts of runs between two positions: each one's start, end and first row of features."""
        length = self.picture.layout.run_length
        for index, at in enumerate(self.starts):
            low, high = max(start, at), min(end, at + length)
            if low < high:
                yield low, high, index * length + low - at


Spans = Sequence[ImageSpan]


def cache_keys(tokens: Sequence[int], spans: Spans) -> list[int]:
    """The tokens, with each image token replaced by 31 bits drawn from its picture's digest.

    Those are negative, so no text can spell them.
    """
    keys = list(tokens)
    for span in spans:
        stream = hashlib.shake_128(span.picture.digest).digest(4 * span.picture.layout.tokens)
        bits = (np.frombuffer(stream, "<i4") | np.int32(-(2**31))).tolist()
        for low, high, first in span.overlaps(0, len(keys)):
            keys[low:high] = bits[first : first + high - low]
    return keys


def position_shift(spans: Spans, length: int) -> int:
    """The position of a text token minus its index, after `length` tokens.

    With 3-D positions, a picture takes up only as many as its longer side has tokens.
    """
    layouts = (span.picture.layout for span in spans if span.end <= length)
    return sum(
        max(layout.grid_width, layout.tokens // layout.grid_width) - layout.tokens
        for layout in layouts
        if layout.grid_width
    )


def positions(spans: Spans, start: int, end: int) -> np.ndarray:
    """`[3, end - start]`: the time, row and column of each token. They are equal for text."""
    result = np.tile(np.arange(start, end, dtype=np.int32) + position_shift(spans, start), (3, 1))
    for span in spans:
        for low, high, first in span.overlaps(start, end):
            rows, columns = np.divmod(np.arange(first, first + high - low), span.picture.layout.grid_width)
            corner = span.start + position_shift(spans, span.start)
            result[:, low - start : high - start] = corner + np.stack([0 * rows, rows, columns])
            result[:, high - start :] += position_shift([span], high)
    return result
