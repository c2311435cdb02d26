"""The one decoding path: each row's last token and its drafts go in, and one or more tokens come out."""

import time
from collections.abc import Callable

import mlx.core as mx

from ...protocol.events import RequestEvent
from ..model.network import Network, padded
from ..sampling.draw import Bitmask, Draw, allows
from ..sampling.picks import Odds, Picks
from ..speculation.speculator import Plan, Speculator
from .group import Group
from .row import Row
from .scheduler import time_share


class Decoder:
    def __init__(
        self,
        network: Network,
        speculator: Speculator,
        events: list[RequestEvent],
        fail: Callable[[int, Exception], None],
    ) -> None:
        self._network = network
        self._speculator = speculator
        self._events = events
        self._fail = fail

    def step(self, group: Group, widest: int, may_run_ahead: bool) -> None:
        """Plan, run, record."""
        rows, stack = group.rows, group.batch.stacks[0]
        plan = self._speculator.plan(group, widest)
        was_ahead = group.ahead is not None
        drafts = self._speculator.draft(group, {} if was_ahead else plan)
        width = 1 + max(map(len, drafts))

        began = time.perf_counter()
        logits, group.ahead = group.ahead, None
        if logits is None:
            inputs = padded([[row.tokens[-1], *draft] for row, draft in zip(rows, drafts, strict=True)])
            logits = self._network.forward(inputs, stack, tentative=width > 1)
            if width == 1:
                stack.commit([1] * len(rows))
        picks = self._sample(logits, rows, drafts)
        mx.async_eval(picks.arrays(), stack.arrays())
        # A pass needs only the token, which is already on the device. So it can run while the host records.
        if may_run_ahead and not plan and all(row.generated and row.remaining > 1 for row in rows):
            group.ahead = self._network.forward(picks.tokens[:, None], stack)
            stack.commit([1] * len(rows))
            mx.async_eval(group.ahead, stack.arrays())

        keep = self._record(rows, drafts, plan, logits, picks)
        if width > 1:
            stack.commit(keep)
        seconds = time.perf_counter() - began
        group.clock += seconds / time_share(len(rows))
        if was_ahead == (group.ahead is not None):  # otherwise this step held two passes, or none
            self._speculator.costs.observe(group.pace, len(rows), width, seconds)

    def _sample(self, logits: mx.array, rows: list[Row], drafts: list[list[int]]) -> Picks:
        """Sample after every token of the pass, each as if the drafts before it had been emitted."""
        draws, places, alternatives = [], [], []
        for place, (row, draft) in enumerate(zip(rows, drafts, strict=True)):
            position = row.generated
            draws.append(Draw(row.sampling, position, (), self._allowed(row)))
            if draft:
                draws += [Draw(row.sampling, position + n, draft[:n]) for n in range(1, len(draft) + 1)]
            places += range(place * logits.shape[1], place * logits.shape[1] + len(draft) + 1)
            alternatives += [row.alternatives] * (len(draft) + 1)
        flat = logits.reshape(-1, logits.shape[2])
        return Picks(flat if len(places) == len(flat) else flat[mx.array(places)], draws, alternatives)

    def _allowed(self, row: Row) -> Bitmask | None:
        try:
            return row.reply.allowed()
        except Exception as error:
            self._fail(row.request, error)
            return None

    def _record(
        self, rows: list[Row], drafts: list[list[int]], plan: Plan, logits: mx.array, picks: Picks
    ) -> list[int]:
        """Emit each row's tokens up to its first wrong draft. Returns how many inputs each row keeps."""
        tokens, odds = picks.read()
        keep, first, now = [], 0, time.perf_counter()
        for place, (row, draft) in enumerate(zip(rows, drafts, strict=True)):
            delta, accepted = row.new_delta(), 0
            try:
                while not row.done:
                    token, token_odds = tokens[first + accepted], odds.get(first + accepted)
                    if accepted and (allowed := row.reply.allowed()) is not None:
                        token, token_odds = _obeying(allowed, row, token, token_odds, logits[place, accepted])
                    row.emit(token, token_odds, delta)
                    if accepted == len(draft) or token != draft[accepted]:
                        break
                    accepted += 1
            except Exception as error:
                self._fail(row.request, error)
                delta.tokens.clear()
            if draft:
                row.usage.drafted_tokens += len(draft) if not row.done else min(len(draft), len(delta.tokens))
                row.usage.accepted_drafts += accepted
                plan[place][0].learn(row, len(draft), accepted)
            if delta.tokens:
                row.first_token_at = row.first_token_at or now
                self._events.append(delta)
                if row.done:
                    self._events.append(row.finished())
            keep.append(max(1, len(delta.tokens)))
            first += len(draft) + 1
        return keep


def _obeying(
    allowed: Bitmask, row: Row, token: int, odds: Odds | None, logits: mx.array
) -> tuple[int, Odds | None]:
    """What a position after a draft would have given had its restriction been known when it was sampled.

    The reply learns that only from the tokens before it, so no grammar or router is ever rolled back.
    """
    if allows(allowed, token) and not row.sampling.truncates:
        return token, odds  # the best of all tokens is also the best of those allowed
    draw = Draw(row.sampling, row.generated, (), allowed)
    tokens, all_odds = Picks(logits[None], [draw], [row.alternatives]).read()
    return tokens[0], all_odds.get(0)
