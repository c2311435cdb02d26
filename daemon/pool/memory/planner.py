"""Who gets memory, and who gives way. Plain functions of plain data.

Room comes first from spare memory, which holds only cached prefixes, then from idle models. After that a
model waits in line, and those in its way take no new requests. Once it is overdue, they are paused.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Claim(Generic[Key]):
    """One model's call on memory. In size, `floor` <= `needed` <= `wanted`."""

    key: Key
    floor: int  # the least that it has while it is loaded
    needed: int  # for its running requests or, if it waits in line, to leave the line
    wanted: int  # for all its requests to run at once, at full speed
    ceiling: int
    weight: int = 1  # its part of the spare memory
    cached: int = 0  # the bytes of its cached prefixes
    occupied: int = 0  # of its present budget, what it could not give up without evicting
    outgrown_budget: int = 0  # a budget under which some of its requests have to queue
    loaded: bool = True
    running: bool = False  # unloading it would pause requests
    evictable: bool = True
    last_used: float = 0.0
    recently_used: bool = False
    held: bool = False  # the last plan gave it no new requests
    protected: bool = False  # it waited for its memory, and its time slice has not ended
    overdue: bool = False  # it has waited in line for `pause_after`


@dataclass
class MemoryPlan(Generic[Key]):
    budgets: dict[Key, int] = field(default_factory=dict)  # of all that stay loaded or may load
    evict: dict[Key, Key | None] = field(default_factory=dict)  # to unload now, each with whom it is for
    hold: set[Key] = field(default_factory=set)  # to give no new requests
    blocked: dict[Key, list[Key]] = field(default_factory=dict)  # those left in line, and whom they wait for


def plan_memory(total: int, others: Sequence[Claim[Key]], line: Sequence[Claim[Key]]) -> MemoryPlan[Key]:
    """`line` holds the models that cannot run for lack of memory, oldest first; `others` the loaded rest."""
    planner = _MemoryPlanner(total, others, line)
    planner.fit_budget()
    planner.serve_line()
    planner.evict_for_queued()
    planner.divide()
    planner.lend_unused()
    return planner.plan


class _MemoryPlanner(Generic[Key]):
    def __init__(self, total: int, others: Sequence[Claim[Key]], line: Sequence[Claim[Key]]) -> None:
        self.plan = MemoryPlan[Key]()
        self._total, self._others, self._line = total, others, line
        self._kept = {claim: claim.needed for claim in others}  # before the spare memory is divided
        self._kept |= {claim: claim.floor for claim in line if claim.loaded}
        self._active = {claim for claim in others if claim.running}  # those that can use more than they keep

    def fit_budget(self) -> None:
        """After the budget was lowered, idle models leave, and running ones when they have finished."""
        for claim in self._choose(self._others, -self._free(), force=False) or ():
            if claim.running or not claim.evictable:
                self.plan.hold.add(claim.key)
            else:
                self._evict(claim, None)

    def serve_line(self) -> None:
        overdue = None  # the first that is overdue and still blocked. Nobody overtakes it
        for place, claim in enumerate(self._line):
            if claim.key in self.plan.evict:
                continue
            if overdue:
                self.plan.blocked[claim.key] = [overdue.key]
            elif not self._serve(claim, [*self._others, *self._line[place + 1 :]]) and claim.overdue:
                overdue = claim

    def evict_for_queued(self) -> None:
        """Idle models leave for requests that would otherwise queue, but not to make running ones faster.

        Those in recent use stay, or a model with light traffic would load anew for each request.
        """
        queueing = [claim for claim, share in self._shares().items() if share <= claim.outgrown_budget]
        short = sum(map(self._extra, queueing)) - max(0, self._free())
        for claim in sorted(self._others, key=lambda claim: claim.last_used):
            idle = claim in self._kept and not (claim.running or claim.recently_used)
            if short > 0 and idle and claim.evictable:
                short -= self._kept[claim]
                self._evict(claim, max(queueing, key=self._extra).key)

    def divide(self) -> None:
        """Each gets its floor and a part of the rest by weight, or what its requests want if that is more.

        So budgets stay put while light traffic comes and goes, and a lone model gets everything.
        """
        in_use = {claim: share - claim.floor for claim, share in self._shares().items()}
        spare = max(0, self._total - sum(claim.floor for claim in in_use))
        weights = sum(claim.weight for claim in in_use)
        for claim in sorted(
            in_use, key=lambda claim: (claim.weight > 0, -in_use[claim] / (claim.weight or 1))
        ):
            part = max(in_use[claim], spare * claim.weight // (weights or 1))
            budget = max(self._kept[claim], min(claim.floor + part, claim.ceiling))
            self.plan.budgets[claim.key] = budget
            spare, weights = max(0, spare - budget + claim.floor), weights - claim.weight

    def lend_unused(self) -> None:
        """Lend the empty part of one model's share to another whose cached prefixes exceed its own share.

        The lender takes it back as its cache fills. Without the loan, a chat longer than its model's share
        would be evicted after every reply, while memory stood empty.
        """
        budgets = self.plan.budgets
        claims = sorted(self._kept, key=lambda claim: claim.last_used)
        for borrower in reversed(claims):
            for lender in claims:
                short = min(borrower.occupied, borrower.ceiling) - budgets[borrower.key]
                in_use = max(lender.occupied, self._kept[lender] + self._extra(lender) + lender.cached)
                loan = max(0, min(short, budgets[lender.key] - in_use))
                budgets[borrower.key] += loan
                budgets[lender.key] -= loan

    def _serve(self, claim: Claim[Key], candidates: Sequence[Claim[Key]]) -> bool:
        # A request that was accepted before the ceiling fell is still owed its room, even by pinned models.
        owed = claim.needed > claim.ceiling
        short = claim.needed - self._kept.get(claim, 0) - self._free() - max(0, claim.needed - self._total)
        victims = self._choose(candidates, short, force=owed)
        if victims is None:
            self.plan.blocked[claim.key] = [other.key for other in self._kept if other is not claim]
            return False
        running = [victim for victim in victims if victim.running]
        if running and (not claim.overdue or any(victim.protected for victim in running)):
            self.plan.hold.update(victim.key for victim in running)
            self.plan.blocked[claim.key] = [victim.key for victim in running]
            return False
        for victim in victims:
            above_floor = self._kept[victim] - victim.floor
            if short > above_floor and (victim.evictable or owed):
                short -= self._kept[victim]
                self._evict(victim, claim.key)
            else:  # it stays loaded, and pauses as many of its requests as it must
                self._kept[victim] -= min(short, above_floor)
                short -= min(short, above_floor)
        self._kept[claim] = claim.needed
        self._active.add(claim)
        return True

    def _choose(self, candidates: Sequence[Claim[Key]], short: int, force: bool) -> list[Claim[Key]] | None:
        """The cheapest to disturb that can free `short` bytes, or None if all of them together cannot."""

        def gain(claim: Claim[Key]) -> int:
            return self._kept[claim] - (0 if claim.evictable or force else claim.floor)

        def cost(claim: Claim[Key]) -> tuple[object, ...]:
            # Models that are already held come first. Otherwise two busy ones would be held in alternation,
            # neither would run dry, and a third would starve.
            paused = claim in self._line
            return force and not claim.evictable, claim.running, paused, claim.protected, not claim.held

        chosen = []
        for claim in sorted(candidates, key=lambda claim: (cost(claim), claim.last_used)):
            if short > 0 and claim in self._kept and gain(claim):
                chosen.append(claim)
                short -= gain(claim)
        if short > 0:
            return None
        for claim in chosen[::-1]:  # a large one may have made the smaller ones before it unnecessary
            if short + gain(claim) <= 0:
                chosen.remove(claim)
                short += gain(claim)
        return chosen

    def _evict(self, claim: Claim[Key], for_whom: Key | None) -> None:
        del self._kept[claim]
        self.plan.evict[claim.key] = for_whom

    def _shares(self) -> dict[Claim[Key], int]:
        """What each keeps, and its part of the free memory by how much more it wants."""
        free, extras = max(0, self._free()), sum(map(self._extra, self._kept))
        return {
            claim: kept + self._extra(claim) * min(free, extras) // max(1, extras)
            for claim, kept in self._kept.items()
        }

    def _free(self) -> int:
        return self._total - sum(self._kept.values())

    def _extra(self, claim: Claim[Key]) -> int:
        return max(0, min(claim.wanted, claim.ceiling) - self._kept[claim]) if claim in self._active else 0
