"""Rows that share forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from ..cache.batch import Batch
from ..speculation.costs import Pace
from .row import Row


@dataclass(eq=False)
class Group:
    """While it decodes, the batch holds every token of each row but the last, unless a pass is `ahead`."""

    rows: list[Row]
    batch: Batch
    ahead: mx.array | None = None  # logits of a pass that was started before its input was read
    pace: Pace = field(default_factory=Pace)
    clock: float = 0.0  # the device time that it has had, over its share

    @property
    def longest(self) -> int:
        return max(self.batch.lengths)

    def keep_only(self, places: list[int]) -> None:
        """Drop the other rows, and size the buffers for those that stay."""
        if len(places) < len(self.rows):
            self.pace.level, self.pace.width = None, 0
            if self.ahead is not None:
                self.ahead = self.ahead[mx.array(places)]
        self.rows = [self.rows[place] for place in places]
        self.batch = Batch.of_rows([(self.batch, places)])

    @classmethod
    def merged(cls, groups: Sequence["Group"]) -> "Group":
        assert all(group.ahead is None for group in groups)
        batch = Batch.of_rows([(group.batch, list(range(len(group.rows)))) for group in groups])
        slowest = max(groups, key=lambda group: group.pace.seconds).pace
        pace = Pace(seconds=slowest.seconds, since_plain=slowest.since_plain)
        rows = [row for group in groups for row in group.rows]
        return cls(rows, batch, pace=pace, clock=min(group.clock for group in groups))
