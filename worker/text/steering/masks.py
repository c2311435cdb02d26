"""Sets of tokens in llguidance's layout: bit `t % 32` of word `t // 32` allows token `t`."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int32]


def only(tokens: Iterable[int], width: int) -> Mask:
    indices = np.fromiter(tokens, np.uint32)
    words = np.zeros(-(-width // 32), np.uint32)
    np.bitwise_or.at(words, indices >> 5, np.uint32(1) << (indices & 31))
    return words.view(np.int32)


def without(tokens: frozenset[int], width: int) -> Mask | None:
    if not tokens:
        return None
    past_the_end = range(width, -(-width // 32) * 32)
    return ~only([*tokens, *past_the_end], width)
