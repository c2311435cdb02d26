"""Chooses, for each step, which drafter serves each row and how deep: the most expected tokens per second."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ..engine.group import Group
from .costs import WIDTHS, PassCosts, size_class
from .drafter import Drafter

_MARGIN = 1.04  # drafts must beat plain decoding by more than the noise in the measurements
_FIRST_PROBE, _LAST_PROBE = 16, 256  # passes between tries of a model drafter that does not pay

Plan = dict[int, tuple[Drafter, int]]  # by place in the group: who drafts, and how many tokens
_Offer = tuple[Drafter, list[float]]  # the expected number of accepted drafts at each depth


class Speculator:
    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self.drafters = list(drafters)
        self.costs = PassCosts()
        self._draft_seconds: dict[int, float] = {}  # of one step of the model drafter, by size class
        self._probe_interval = self._until_probe = _FIRST_PROBE

    def plan(self, group: Group, widest: int) -> Plan:
        if not self.drafters or widest < 2 or self.costs.needs_plain_pass(group.pace, len(group.rows)):
            return {}
        offers: dict[int, list[_Offer]] = defaultdict(list)
        for place, row in enumerate(group.rows):
            if row.speculate and (depth := min(widest, row.remaining) - 1) > 0:
                for drafter in self.drafters:
                    if chances := drafter.chances(row, depth):
                        offers[place].append((drafter, list(accumulate(chances))))
        plan = self._best(group, offers, widest) if offers else {}
        return self._with_probe(group, plan)

    def _best(self, group: Group, offers: dict[int, list[_Offer]], widest: int) -> Plan:
        rows, level = len(group.rows), group.pace.level or 1.0
        best_plan: Plan = {}
        best_speed = _MARGIN * rows / self.costs.factor(rows, 1)
        deepest = max(len(gains) for each in offers.values() for _, gains in each)
        draft_cost = self._draft_seconds.get(size_class(rows), 0.0) / level
        for with_model in {False} | {drafter.runs_a_model for drafter in self.drafters}:
            for narrower, width in pairwise(WIDTHS):
                if width > widest or narrower > deepest:
                    break
                plan, tokens, model_depth = {}, float(rows), 0
                for place, each in offers.items():
                    most = 0.0
                    for drafter, gains in each:
                        depth = min(width - 1, len(gains))
                        if gains[depth - 1] > most and (with_model or not drafter.runs_a_model):
                            most, plan[place] = gains[depth - 1], (drafter, depth)
                    tokens += most
                    if most and plan[place][0].runs_a_model:
                        model_depth = max(model_depth, plan[place][1])
                speed = tokens / (self.costs.factor(rows, width) + model_depth * draft_cost)
                if speed > best_speed:
                    best_plan, best_speed = plan, speed
        return best_plan

    def _with_probe(self, group: Group, plan: Plan) -> Plan:
        """A model drafter that is never run could never show that it has become worth running."""
        drafter = next((drafter for drafter in self.drafters if drafter.runs_a_model), None)
        if not drafter:
            return plan
        if any(chosen is drafter for chosen, _ in plan.values()):
            self._probe_interval = self._until_probe = _FIRST_PROBE
            return plan
        self._until_probe -= 1
        if plan or self._until_probe > 0:
            return plan
        return {
            place: (drafter, 1) for place, row in enumerate(group.rows) if row.speculate and row.remaining > 1
        }

    def draft(self, group: Group, plan: Plan) -> list[list[int]]:
        depths: dict[Drafter, dict[int, int]] = defaultdict(dict)
        for place, (drafter, depth) in plan.items():
            depths[drafter][place] = depth
        drafts: dict[int, list[int]] = {}
        for drafter, wanted in depths.items():
            began = time.perf_counter()
            drafts |= drafter.propose(group, wanted)
            if drafter.runs_a_model:
                self._time_drafter(len(group.rows), (time.perf_counter() - began) / max(wanted.values()))
        return [drafts.get(place, []) for place in range(len(group.rows))]

    def _time_drafter(self, rows: int, seconds: float) -> None:
        usual = self._draft_seconds.get(size_class(rows), seconds)
        # Warm-up and catching up only ever add time, so a quicker step is the more believable.
        self._draft_seconds[size_class(rows)] = usual + (0.6 if seconds < usual else 0.1) * (seconds - usual)
        if self._until_probe <= 0:
            self._probe_interval = self._until_probe = min(2 * self._probe_interval, _LAST_PROBE)
