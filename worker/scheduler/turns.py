"""How the device's time is shared: between prefill and streams, and among decoding batches."""

import math

from .batches import Batch

_BESIDE_STREAMS = 0.58  # seconds of prefill between two steps of a stream, for each waiting prompt
_MOST_PROMPTS = 3
_ALONE = 1.5  # seconds for a chunk; also how long a new request or a cancel may wait to be noticed
# A stream's share of the time beside one prompt. It is small because a step costs about the same for one row
# as for many, so everyone ends sooner if prompts join the batch soon.
_STREAM_SHARE, _MOST_STREAM_SHARE = 0.025, 0.5
_STEPS_PER_TURN, _LONGEST_TURN = 6, 0.15  # of one decoding batch among several
_LONGEST_CHARGE = 1.0  # seconds for one step, or a batch that met a stall would then sit out as long again


class Turns:
    def __init__(self) -> None:
        self._stalled = 0.0  # seconds of prefill since the streams last ran
        self._due: set[int] = set()  # batches that are owed a step before the next chunk
        self._streams_until = 0.0
        self._has_streams = False
        self._step_seconds = 0.0  # of the last decoding step
        self._clock = 0.0  # of the last batch to run

    def prefill_seconds(self, prefilling: list[Batch], decoding: list[Batch], now: float) -> float:
        """How long the next chunk may last, or 0 if it is the streams' turn."""
        self._due.intersection_update(batch.id for batch in decoding)
        self._has_streams = bool(decoding)
        if not decoding or not prefilling:
            self._stalled = self._streams_until = 0.0
            return _ALONE if prefilling else 0.0
        if self._due or now + self._step_seconds < self._streams_until:
            return 0.0
        prompts, streams = (sum(len(batch.sequences) for batch in each) for each in (prefilling, decoding))
        left = _BESIDE_STREAMS * min(prompts, _MOST_PROMPTS) - self._stalled
        if left >= _BESIDE_STREAMS / 2:
            return min(left, _ALONE)
        self._due = {batch.id for batch in decoding}
        self._streams_until = now + self._stalled * min(_STREAM_SHARE * streams / prompts, _MOST_STREAM_SHARE)
        self._stalled = 0.0
        return 0.0

    def next_batch(self, decoding: list[Batch]) -> Batch:
        """One that is owed a step, or else the one that has had the least time."""
        for batch in decoding:
            batch.clock = max(batch.clock, self._clock)  # a new batch has no time saved up
        self._clock = min(batch.clock for batch in decoding)
        batch = min(decoding, key=lambda each: (each.id not in self._due, each.clock))
        self._due.discard(batch.id)
        return batch

    def deadline(self, prefilling: bool, several: bool, now: float, step_seconds: float) -> float:
        """Until when a step of this batch may start the next one, which must end within its turn."""
        shared = now + min(_STEPS_PER_TURN * step_seconds, _LONGEST_TURN) if several else math.inf
        return (min(shared, self._streams_until) if prefilling else shared) - 2 * step_seconds

    def charge_prefill(self, seconds: float) -> None:
        self._stalled += seconds if self._has_streams else 0.0

    def charge_step(self, batch: Batch, seconds: float) -> None:
        self._step_seconds = seconds
        # Equal time for batches would slow a crowd, and equal time for rows would starve a loner.
        batch.clock += min(seconds, _LONGEST_CHARGE) / math.sqrt(len(batch.sequences))
