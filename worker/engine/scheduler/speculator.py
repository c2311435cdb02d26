"""Chooses, for each step, which drafter serves each row and how deep: the most expected tokens per second.

Only a step that runs an option can correct the estimates of its cost and acceptance. So an option that seems
worse is explored now and then, as often as loses a thousandth of the decoding time.
"""

from itertools import pairwise
from typing import NamedTuple

from ...plan.spec import DrafterSpec
from ..cache_manager import Batch
from .costs import CostModel, Shape
from .drafters import DraftSource, Offer

_WIDTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24)  # few, as each compiles kernels and has to be explored
_MARGIN = 1.01  # drafts must beat plain decoding by more than the noise in the estimates
_EXPLORATION_SHARE = 0.001  # for each option, so that all the widths of a drafter lose about 1%
_FIRST_TRY = 0.1  # of a step: what an option that never ran may lose at once, so that short replies find it
_PLAIN_RUN = 4  # steps of plain decoding in one try, as its passes overlap only from the third on
_ASKING_SECONDS = 100e-6  # for each row, nearly all of it for the n-gram lookup's search
_LONGEST_DROUGHT = 400  # steps. After so many, asking takes one part in this many of the time

Drafts = dict[int, tuple[Offer, int]]  # by row: the offer that is taken, and how many of its tokens
_Offers = dict[int, list[Offer]]  # by row
_Key = tuple[str | None, int, int]  # an option's drafter network, its class of batch size and its width


class _Option(NamedTuple):
    key: _Key
    drafts: Drafts
    tokens: float  # that the step is expected to give, over all rows
    seconds: float


class _Rest:
    """Says which steps go without asking the drafters, as asking takes the host's time for every row.

    While no drafts are accepted, they are asked less and less often, in proportion to what the asking costs
    beside a pass. A rest shortens as rows leave, and there is none after an accepted draft or while a reply
    follows its prediction.
    """

    def __init__(self) -> None:
        self._length = 0.0  # steps, for each row
        self._rested = 0  # steps since the drafters were asked
        self._drought = 0  # steps since accepted drafts last added up to a token for each row
        self._accepted = self._accepted_before = 0  # by all drafters: so far, and before the drought

    def count_step(self, batch: Batch, accepted: int) -> bool:
        """Count a step of the drought, and return whether it is one of rest."""
        rows = len(batch.sequences)
        predicted = any(each.prediction.run for each in batch.sequences if each.prediction)
        if predicted or accepted > self._accepted:
            self._length = 0.0
        self._accepted, self._drought = accepted, min(self._drought + 1, _LONGEST_DROUGHT)
        if accepted >= self._accepted_before + rows:
            self._accepted_before, self._drought = accepted, 0
        resting = self._rested < int(self._length * rows)
        self._rested += resting
        return resting

    def begin(self, pass_seconds: float) -> None:
        self._length = self._drought * _ASKING_SECONDS / pass_seconds

    def end(self) -> int:
        """Returns how many steps it lasted."""
        steps, self._length, self._rested = self._rested, 0.0, 0
        return steps


class Speculator:
    def __init__(self, drafters: list[DraftSource], costs: CostModel, can_undo: bool) -> None:
        """Unless the model `can_undo` part of a pass, only a row that is alone drafts, and it may carry."""
        self.drafters = drafters
        self._costs, self._can_undo = costs, can_undo
        self._elapsed = 0.0  # seconds of decoding in which drafts were allowed
        self._tried: dict[_Key, float] = {}  # the value of `_elapsed` at each option's last try
        self._plain_steps = _PLAIN_RUN  # left in this try. A model starts with one, as the baseline
        self._rest = _Rest()

    def choose(self, batch: Batch, widest: int, overlapped: bool = False) -> Drafts:
        """Pick a step's drafts and record the try.

        An `overlapped` pass cannot have drafts. Picking some calls that pass off, so they count as no try.
        """
        rows = len(batch.sequences)
        self._plain_steps -= 1
        if self._plain_steps >= 0 or not self.drafters or (rows > 1 and not self._can_undo):
            return {}
        if self._rest.count_step(batch, sum([each.accepted for each in self.drafters])):
            return {}
        plain, *others = options = self._options(batch, self._ask_drafters(batch, widest), widest)
        self._elapsed += self._rest.end() * plain.seconds
        best = max(others, key=lambda option: option.tokens / option.seconds, default=plain)
        if best.tokens / best.seconds < _MARGIN * plain.tokens / plain.seconds:
            best = plain
        due = (option for option in options if self._due(option, best, plain))
        chosen = next(due, best)
        if chosen is plain or not overlapped:
            self._elapsed += chosen.seconds
            self._tried[chosen.key] = self._elapsed
        if chosen is plain and best is not plain:
            self._plain_steps = _PLAIN_RUN - 1
        elif chosen is plain or not overlapped:
            self._rest.begin(plain.seconds)
        return chosen.drafts

    def _due(self, option: _Option, best: _Option, plain: _Option) -> bool:
        """Whether enough time has passed since the option's last try to pay for what another would lose."""
        if option is best:
            return False
        at_best_rate = option.tokens * best.seconds / best.tokens
        loss = abs(option.seconds - at_best_rate) + (_MARGIN - 1) * plain.seconds
        allowed = _EXPLORATION_SHARE * (self._elapsed - self._tried.get(option.key, 0.0))
        if option.key not in self._tried and option is not plain:
            allowed += _FIRST_TRY * plain.seconds
        return loss * (_PLAIN_RUN if option is plain else 1) <= allowed

    def _ask_drafters(self, batch: Batch, widest: int) -> _Offers:
        """An error fails only its row's request."""
        offers: _Offers = {}
        for row, sequence in enumerate(batch.sequences):
            depth = min(widest, sequence.remaining) - 1
            if sequence.request.speculate and not sequence.finished and depth > 0:
                try:
                    offers[row] = [offer for each in self.drafters if (offer := each.draft(sequence, depth))]
                except Exception as error:
                    sequence.request.fail(error)
        return offers

    def _options(self, batch: Batch, offers: _Offers, widest: int) -> list[_Option]:
        """Plain decoding, and then each width with each network or none."""
        rows, context = len(batch.sequences), batch.context
        size = rows.bit_length()
        options = [_Option((None, size, 1), {}, rows, self._costs.seconds(Shape(rows, 1, context)))]
        for network in {None, *(drafter.network for drafter in self.drafters)}:
            for narrower, width in pairwise(_WIDTHS):
                drafts, expected = _best_drafts(offers, network, min(width, widest) - 1)
                shape = pass_shape(rows, context, drafts)
                if shape.width <= narrower or (network and not shape.drafter):
                    break
                seconds = (
                    self._costs.seconds(shape) if self._can_undo else self._with_carry(batch, *drafts[0])
                )
                options.append(_Option((shape.drafter, size, width), drafts, rows + expected, seconds))
        return options

    def _with_carry(self, batch: Batch, offer: Offer, depth: int) -> float:
        """A lone row's pass, with what its carry will add to the next one, less what it already owed."""

        def seconds(more: int) -> float:
            return self._costs.seconds(Shape(1, 1 + more, batch.context))

        carried, expected = batch.carried, [0.0, *offer.gains]
        all_right = expected[depth] - expected[depth - 1]
        accepted_if_not = (expected[depth] - depth * all_right) / max(1 - all_right, 1e-9)
        owed_later = (1 - all_right) * (seconds(carried + 1 + round(accepted_if_not)) - seconds(0))
        # The table need not rise, but no pass is taken to cost less than a plain one.
        return seconds(0) + max(0, seconds(carried + depth) - seconds(carried) + owed_later)


def _best_drafts(offers: _Offers, network: DrafterSpec | None, deepest: int) -> tuple[Drafts, float]:
    """Each row's best offer, of this network's and those that need none, and the expected accepted drafts."""
    drafts: Drafts = {}
    total = 0.0
    for row, own in offers.items():
        most = 0.0
        for offer in own:
            depth = min(deepest, len(offer.gains))
            if offer.gains[depth - 1] > most and offer.drafter.network in (None, network):
                most, drafts[row] = offer.gains[depth - 1], (offer, depth)
        total += most
    return drafts, total


def pass_shape(rows: int, context: int, drafts: Drafts, carried: int = 0) -> Shape:
    width, name, steps = 1, None, 0
    for offer, depth in drafts.values():
        width = max(width, 1 + depth)
        if network := offer.drafter.network:
            name, steps = network.name, 1 if network.block else max(steps, depth)
    return Shape(rows, carried + width, context, False, name, steps)
