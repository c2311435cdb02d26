"""The engine's policies, as functions of plain numbers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_MAX_CHUNK = 2048
_MIN_CHUNK = 8
_SLICE_PER_STEP = 3  # a running stream's longest gap is about this many steps, plus its own
_SHORTEST_SLICE = 0.02
_LONG_SLICE = 1.0  # also how long a new request or a cancel may wait to be noticed
_MOST_SHARES = 8  # of a burst of prompts, where one share is already near a long slice
_OLDEST_TURN = 4  # every so many chunks go to the oldest prompt, so short ones cannot starve it
_PASS_OVERHEAD_BYTES = 4 << 20  # the host's work for one pass, as the bytes that could be read meanwhile


class PrefillPacer:
    """Sizes prefill chunks by measured time: small while streams are running, large when none is."""

    def __init__(self, pass_seconds: float, attention_share: float) -> None:
        self._pass_seconds = pass_seconds
        self._attention_share = attention_share
        self._token_seconds = pass_seconds / _MIN_CHUNK
        self._turns = 0

    def slice_seconds(self, step_seconds: float, prompts: int, streams: int) -> float:
        """How long prefill may hold the device between two steps. Each waiting prompt has a share."""
        share = max(_SHORTEST_SLICE, _SLICE_PER_STEP * max(step_seconds, self._pass_seconds))
        shares = min(share * prompts, max(share * _MOST_SHARES, _LONG_SLICE))
        return shares if streams else max(shares, _LONG_SLICE)

    def _work(self, context: int) -> float:
        return 1 + context * self._attention_share

    def chunk(self, seconds: float, context: int, wanted: int) -> int:
        fits = (seconds - self._pass_seconds) / (self._token_seconds * self._work(context))
        fits = min(max(int(fits), _MIN_CHUNK), _MAX_CHUNK)
        return wanted if wanted <= fits * 1.25 else fits  # a short tail would cost a whole pass

    def observe(self, tokens: int, context: int, seconds: float) -> None:
        if tokens >= _MIN_CHUNK:
            measured = max(seconds - self._pass_seconds, seconds / 4) / (tokens * self._work(context))
            self._token_seconds += 0.5 * (measured - self._token_seconds)

    def next_prompt(self, remaining: Sequence[int]) -> int:
        """Which prompt goes next, of those given oldest first."""
        self._turns += 1
        return 0 if self._turns % _OLDEST_TURN == 0 else min(range(len(remaining)), key=remaining.__getitem__)


def time_share(rows: int) -> float:
    """A group's weight. Equal time for groups would slow a crowd, and for rows would starve a loner."""
    return rows**0.5


class Shape(NamedTuple):
    rows: int
    longest: int


def plan_merges(shapes: Sequence[Shape], token_bytes: int, weight_bytes: int) -> list[list[int]]:
    """Which groups should share passes: those whose padding costs less to read than a second pass would."""
    order = sorted(range(len(shapes)), key=lambda index: shapes[index].longest)
    merges = [order[:1]]
    for shorter, longer in pairwise(order):
        rows = sum(shapes[index].rows for index in merges[-1])
        padding = rows * (shapes[longer].longest - shapes[shorter].longest) * token_bytes
        if padding < weight_bytes + _PASS_OVERHEAD_BYTES:
            merges[-1].append(longer)
        else:
            merges.append([longer])
    return [merge for merge in merges if len(merge) > 1]
