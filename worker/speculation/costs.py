"""What a wider pass costs on this machine, learnt while serving.

A pass takes a group's own `level`, which drifts with its context and the machine's load, times a
factor for its width, which holds for all groups of about that size. Only two neighbouring passes of
different widths can tell the two apart, so only they move a factor.
"""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass

from ..cache.footprint import MAX_PASS_WIDTH

WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, MAX_PASS_WIDTH)
_FREE_TOKENS = 16  # until measured: this many more tokens in a pass cost as much as reading the weights
_RATE = 0.2
_MOST_BETWEEN_PLAIN = 48  # passes
_WORST_SURPRISE = 2.0  # one pass that was interrupted must not undo what many have shown


@dataclass
class Pace:
    """The recent passes of one group."""

    level: float | None = None
    width: int = 0
    seconds: float = 0.0
    since_plain: int | None = None  # passes since one without drafts was timed


def size_class(rows: int) -> int:
    return (rows * rows).bit_length()  # two classes for each doubling


class PassCosts:
    def __init__(self) -> None:
        self._factors: dict[int, dict[int, float]] = {}
        self._comparisons: Counter[tuple[int, int]] = Counter()

    def needs_plain_pass(self, pace: Pace, rows: int) -> bool:
        """Drafts are judged against plain decoding, so it is timed again: soon at first, then rarely."""
        trust = 2 ** min(self._comparisons[size_class(rows), pace.width] + 1, _MOST_BETWEEN_PLAIN)
        return pace.since_plain is None or pace.since_plain >= min(trust, _MOST_BETWEEN_PLAIN)

    def factor(self, rows: int, width: int) -> float:
        known = self._factors.get(size_class(rows)) or {1: 1.0}
        if width in known:
            return known[width]
        nearest = min(known, key=lambda other: max(other / width, width / other))
        return known[nearest] * (_FREE_TOKENS + rows * width) / (_FREE_TOKENS + rows * nearest)

    def observe(self, pace: Pace, rows: int, width: int, seconds: float) -> None:
        width = WIDTHS[bisect_left(WIDTHS, width)]
        factor = self.factor(rows, width)
        if pace.level is None:
            pace.level = seconds / factor
        surprise = min(max(seconds / (pace.level * factor), 1 / _WORST_SURPRISE), _WORST_SURPRISE)
        if pace.width and width != pace.width:
            known = self._factors.setdefault(size_class(rows), {1: 1.0})
            # Plain decoding is the yardstick, so a surprise there is put down to the width before it.
            moved, error = (pace.width, 1 / surprise) if width == 1 else (width, surprise)
            self._comparisons[size_class(rows), moved] += 1
            rate = max(_RATE, 1 / (self._comparisons[size_class(rows), moved] + 0.25))
            known[moved] = self.factor(rows, moved) * error**rate
            pace.level *= surprise ** (0.8 if width == 1 else _RATE * (1 - rate))
        else:
            pace.level *= surprise**0.5
        pace.width, pace.seconds = width, seconds
        if width == 1:
            pace.since_plain = 0
        elif pace.since_plain is not None:
            pace.since_plain += 1
