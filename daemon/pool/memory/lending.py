"""Lends memory to processes: each makes a claim, `planner.py` makes a plan, and `grant` carries it out.

A server lends to its workers in this way, and a node to its parts.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeVar

from ....protocol.commands import Load
from ...catalog.catalog import ServedModel
from ...catalog.live import LiveConfig
from ..processes.launcher import Launcher
from ..processes.run import ProcessOwner
from .planner import Claim, MemoryPlan
from .sizes import Sizes


class Borrower(ProcessOwner):
    def __init__(self, name: str, load: Load, sizes: Sizes, live: LiveConfig, launcher: Launcher) -> None:
        super().__init__(name, load, live, launcher)
        self.sizes, self.fixed_share = sizes, load.memory_budget
        self.last_used = time.monotonic()

    @property
    @abstractmethod
    def resident(self) -> bool:
        """Whether it has been started, and has not yet given its memory back."""

    @property
    @abstractmethod
    def serving(self) -> bool:
        """Whether its process has requests."""

    @abstractmethod
    def start(self, budget: int, ceiling: int) -> None: ...

    @property
    def stalled(self) -> bool:
        """None of its requests can run under its budget."""
        if not (self.stats and self.serving):
            return False
        return self.stats.memory_needed > max(self.stats.memory_budget, self.budget)

    @property
    def memory_full(self) -> bool:
        """Some of its requests cannot run under its budget."""
        return bool(self.stats and self.serving and self.stats.memory_full)

    @property
    def holds(self) -> int:
        """The memory that it has, or may yet take. A lower budget counts once the process keeps to it."""
        if not self.stats:
            return self.budget
        return max(self.budget, self.stats.memory_used, self.stats.memory_budget if self.serving else 0)

    def floor(self, ceiling: int) -> int:
        return self.fixed_share or self.sizes.floor(ceiling)

    def claim(self, ceiling: int, in_line: bool, models: Sequence[ServedModel] = ()) -> Claim[Self]:
        """Its sizes. The lender adds its standing: whether it runs, may be evicted, and has waited."""
        sizes, stats, floor = self.sizes, self.stats, self.floor(ceiling)
        needed = wanted = floor
        if stats and self.serving:
            most = max(ceiling, stats.memory_needed) if in_line else self.budget
            needed = max(floor, min(sizes.with_headroom(stats.memory_needed), most))
            wanted = max(needed, sizes.with_headroom(stats.memory_wanted))
        filled = sizes.with_headroom(max(stats.memory_used, stats.memory_wanted)) if stats else 0
        return Claim(
            self,
            floor,
            needed,
            wanted,
            ceiling,
            weight=0 if self.fixed_share else sizes.weight(models),
            cached=stats.prefix_bytes if stats else 0,
            occupied=min(self.budget, filled),
            outgrown_budget=stats.memory_budget if stats and self.memory_full else 0,
            loaded=self.resident,
            last_used=self.last_used,
        )


B = TypeVar("B", bound=Borrower)


def grant(
    plan: MemoryPlan[B],
    total: int,
    ceilings: Mapping[B, int],
    line: Sequence[B],
    leave_line: Callable[[B], None] = lambda borrower: None,
) -> None:
    """Lower budgets at once. Raise them, and start processes, only as the memory comes back.

    `ceilings` has every borrower that holds memory or is in the plan.
    """
    ceilings = {each: max(ceiling, each.floor(ceiling)) for each, ceiling in ceilings.items()}
    for borrower, budget in plan.budgets.items():
        if borrower.resident:
            borrower.set_budget(min(budget, borrower.budget), ceilings[borrower])
    total = max(total, sum(plan.budgets.values()))
    served = [each for each in line if each in plan.budgets and each not in plan.blocked]
    for borrower in dict.fromkeys([*served, *plan.budgets]):
        ceiling, stats = ceilings[borrower], borrower.stats
        free = total - sum(other.holds for other in ceilings if other is not borrower)
        budget = min(plan.budgets[borrower], free)
        if borrower in served:
            if budget < (stats.memory_needed if stats else borrower.floor(ceiling)):
                return  # freed memory is kept for it, not for those behind it
            leave_line(borrower)
        if not borrower.resident:
            borrower.start(budget, ceiling)
        elif budget > borrower.budget:
            borrower.set_budget(budget, ceiling)
