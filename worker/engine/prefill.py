"""Reads prompts in chunks, one row at a time, so nothing is padded. The last token is left to decoding."""

import time

import mlx.core as mx

from ...protocol.events import Progress, RequestEvent
from ..cache.index import BLOCK
from ..model.loading import Model
from ..speculation.model_drafters import DraftModelDrafter
from .group import Group
from .memory import Memory
from .saving import Saver, hold_snapshot
from .scheduler import PrefillPacer


def unread(group: Group) -> int:
    return len(group.rows[0].tokens) - 1 - group.longest


class Prefiller:
    def __init__(
        self,
        model: Model,
        draft: DraftModelDrafter | None,
        memory: Memory,
        saver: Saver,
        events: list[RequestEvent],
    ) -> None:
        self.computed_tokens = 0
        self._model = model
        self._draft = draft
        self._memory = memory
        self._saver = saver
        self._events = events
        self._pacer = PrefillPacer(model.pass_seconds, model.attention_share)

    def run(self, prefilling: list[Group], decoding: list[Group]) -> None:
        """Use one slice of time."""
        step_seconds = sum(group.pace.seconds for group in decoding)
        seconds = self._pacer.slice_seconds(step_seconds, len(prefilling), len(decoding))
        deadline = time.perf_counter() + seconds
        while pending := [group for group in prefilling if unread(group)]:
            self._read_chunk(pending[self._pacer.next_prompt([unread(group) for group in pending])], seconds)
            left = deadline - time.perf_counter()
            # What is left of the slice is used only for prompts that it is long enough to finish.
            if (
                not any(0 < unread(g) <= self._pacer.chunk(left, g.longest, unread(g)) for g in pending)
                or left <= 0
            ):
                return
            seconds = left

    def _read_chunk(self, group: Group, seconds: float) -> None:
        (row,), stack, start = group.rows, group.batch.stacks[0], group.longest
        stop = min((length for length in row.checkpoints if length > start), default=len(row.tokens))
        count = self._pacer.chunk(seconds, start, min(stop - start, unread(group)))
        token_bytes = self._model.footprint.prefill_token_bytes(start + count)
        end = start + max(1, min(count, self._memory.workspace // token_bytes))

        began = time.perf_counter()
        self._model.network.read([row.tokens[start:end]], stack)
        mx.eval(stack.arrays())
        self.computed_tokens += end - start
        if self._draft:
            self._draft.catch_up(group, end - start)
        self._pacer.observe(end - start, start, time.perf_counter() - began)

        if end in row.checkpoints or (not unread(group) and not self._model.footprint.needs_snapshots):
            if snapshot := self._saver.save(group, 0):
                hold_snapshot(row, snapshot)
        elif end // BLOCK > start // BLOCK:
            self._saver.save_whole_blocks(group)
        if unread(group) and not row.generated:
            self._events.append(Progress(row.request, end, row.usage.cached_tokens))
