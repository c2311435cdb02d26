"""Sampled tokens on their way from the device, with log probabilities for the positions that want them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from .chain import sample
from .draw import Draw, rows_of
from .largest import largest


class Odds(NamedTuple):
    """The model's own log probabilities, before any stage of the chain."""

    chosen: float
    top: list[tuple[int, float]]  # never empty


class Picks:
    def __init__(self, logits: mx.array, draws: Sequence[Draw], alternatives: Sequence[int | None]) -> None:
        """`alternatives` says how many of the likeliest tokens each draw reports; None for no odds."""
        self.tokens = sample(logits, draws)
        self._places = [place for place, count in enumerate(alternatives) if count is not None]
        self._odds: list[mx.array] = []
        if self._places:
            wanted = rows_of(logits, self._places).astype(mx.float32)
            total = mx.logsumexp(wanted, axis=1, keepdims=True)
            chosen = mx.take_along_axis(wanted, rows_of(self.tokens, self._places)[:, None], axis=1)
            values, tokens = largest(wanted, max(count or 1 for count in alternatives))
            self._odds = [(chosen - total)[:, 0], tokens, values - total]

    def arrays(self) -> list[mx.array]:
        return [self.tokens, *self._odds]

    def read(self) -> tuple[list[int], dict[int, Odds]]:
        """Wait for the device."""
        lists: list[Any] = [array.tolist() for array in self.arrays()]
        rows = zip(self._places, *lists[1:], strict=True)
        return lists[0], {place: Odds(chosen, list(zip(*top, strict=True))) for place, chosen, *top in rows}
