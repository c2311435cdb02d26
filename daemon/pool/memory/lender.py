"""Lends a Mac's memory: a server's to its workers, and a node's to its parts.

What always holds:
- Memory is lent to one worker only after the others have given it back.
- A worker's ceiling, and so its context, depends only on the budget and the pinned models.
- A request is paused for memory, and never ended.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Generic

from ...catalog.budget import machine_budget
from ...catalog.live import LiveConfig
from ..base_worker import W
from ..line import Line
from ..processes.launcher import Launcher
from .planner import Claim, MemoryPlan, plan_memory


class Lender(Generic[W]):
    def __init__(self, live: LiveConfig, on_outdated: Callable[[str], None]) -> None:
        self.launcher = Launcher(live.home.sockets, on_outdated)
        self._live = live
        self._machine_budget = machine_budget()
        self._reserved: dict[W, int] = {}  # the floors of the pinned workers that fit
        self._line = Line[W]()

    @property
    def budget(self) -> int:
        return self._live.config.memory_budget or self._machine_budget

    def ceiling(self, worker: W) -> int:
        unpinned = self.budget - sum(self._reserved.values()) + self._reserved.get(worker, 0)
        return min(unpinned, worker.load.memory_budget or unpinned)

    def floor(self, worker: W) -> int:
        return worker.load.memory_budget or worker.sizes.floor(self.ceiling(worker))

    def _fits(self, worker: W) -> bool:
        return self.floor(worker) <= self.ceiling(worker)

    def _reserve(self, workers: Iterable[W]) -> None:
        self._reserved = {}
        for worker in workers:
            if worker.pinned and self._fits(worker):
                self._reserved[worker] = self.floor(worker)

    def _plan_memory(self, workers: Iterable[W], line: Sequence[W]) -> MemoryPlan[W]:
        others = [self._claim(each, in_line=False) for each in workers if each.running and each not in line]
        return plan_memory(self.budget, others, [self._claim(each, in_line=True) for each in line])

    def _claim(self, worker: W, /, in_line: bool) -> Claim[W]:
        """A subclass adds its standing: whether it is busy, may be evicted, and has waited."""
        sizes, stats, floor, ceiling = worker.sizes, worker.stats, self.floor(worker), self.ceiling(worker)
        needed = wanted = floor
        if stats and worker.serving:
            most = max(ceiling, stats.memory_needed) if in_line else worker.budget
            needed = max(floor, min(sizes.with_headroom(stats.memory_needed), most))
            wanted = max(needed, sizes.with_headroom(stats.memory_wanted))
        filled = sizes.with_headroom(max(stats.memory_used, stats.memory_wanted)) if stats else 0
        return Claim(
            worker,
            floor,
            needed,
            wanted,
            ceiling,
            weight=0 if worker.load.memory_budget else sizes.weight(worker.models),
            cached=stats.prefix_bytes if stats else 0,
            occupied=min(worker.budget, filled),
            outgrown_budget=stats.memory_budget if stats and worker.memory_full else 0,
            loaded=worker.resident,
            last_used=worker.last_used,
            protected=self._line.has_slice(worker),
        )

    def _grant(self, plan: MemoryPlan[W], workers: Collection[W], line: Sequence[W]) -> list[W]:
        """Lowers budgets at once. Raises them, and starts workers, only as the memory comes back.

        Returns those in the line that got their memory.
        """
        ceilings = {worker: max(self.ceiling(worker), self.floor(worker)) for worker in plan.budgets}
        for worker, budget in plan.budgets.items():
            if worker.resident:
                worker.set_budget(min(budget, worker.budget), ceilings[worker])
        total = max(self.budget, sum(plan.budgets.values()))
        served = [worker for worker in line if worker in plan.budgets and worker not in plan.blocked]
        for worker in dict.fromkeys([*served, *plan.budgets]):
            free = total - sum(other.holds for other in workers if other is not worker)
            budget = min(plan.budgets[worker], free)
            least = worker.stats.memory_needed if worker.stats else self.floor(worker)
            if worker in served and budget < least:
                return served[: served.index(worker)]  # freed memory is kept for it, not for those behind it
            if not worker.resident:
                worker.start(budget, ceilings[worker])
            elif budget > worker.budget:
                worker.set_budget(budget, ceilings[worker])
        return served
