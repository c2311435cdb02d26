"""One position to sample."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .settings import RowSampling

Bitmask = NDArray[np.int32]  # token t is allowed if bit t % 32 of word t // 32 is set


class Draw(NamedTuple):
    settings: RowSampling
    position: int  # in the reply
    drafts: Sequence[int] = ()  # judged as if they had been emitted
    allowed: Bitmask | None = None


def allows(mask: Bitmask, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


def column(draws: Sequence[Draw], value: Callable[[RowSampling], float]) -> mx.array:
    return mx.array([[float(value(draw.settings))] for draw in draws])


def rows_of(array: mx.array, places: list[int]) -> mx.array:
    return array if len(places) == array.shape[0] else array[mx.array(places)]
