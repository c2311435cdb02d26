"""How the device's time is shared: between prefill and streams, among prompts, and among decoding batches.

A stream is a sequence that is decoding. While there are both prompts and streams, a slice of prefill
alternates with a slice of decoding in which every stream gets at least one step. Streams are one batch,
unless the model cannot group its rows or memory is too short to join them.
"""

import math
from collections.abc import Iterable

from ..cache_manager import Batch

# Seconds of prefill between two steps of a stream, for each waiting prompt. A reader hardly notices this
# pause, and it is about the time of a 2,048-token chunk on a fast model, where prefill is at full speed.
_SLICE_BESIDE_STREAMS = 0.58
_MOST_PROMPTS = 3  # more prompts than this do not lengthen the pause, so it stays under two seconds
_SLICE_ALONE = 1.5  # seconds for a chunk, which is how long a new request or a cancel may wait to be noticed
# A stream's share of the time beside one prompt. It is small because a step costs about the same for one row
# as for many, so everyone ends sooner if prompts join the batch soon.
_STREAM_SHARE = 0.025
_MOST_STREAM_SHARE = 0.5  # so that a crowd of streams leaves a prompt two thirds of the time
# One decoding batch among several keeps the device for a few steps, as only a batch's own steps can overlap.
_STEPS_PER_SLICE = 6
_LONGEST_DECODE_SLICE = 0.15  # seconds, so that the other batches' streams still look smooth
_OLDEST_EVERY = 4  # every fourth chunk goes to the oldest prompt, so that short prompts cannot starve it


class TimeSharing:
    def __init__(self) -> None:
        self.prefill_seconds = 0.0  # how long this step's chunk may last, or 0 if the step is to decode
        self._paused = 0.0  # seconds of prefill since the streams last ran
        self._decode_until = 0.0  # the end of the streams' slice, or 0 while there are no prompts or streams
        self._has_streams = False
        self._step_seconds = 0.0  # of the last decoding step
        self._round: list[Batch] = []  # the decoding batches that get a turn before any gets another
        self._chunks = 0

    def begin_step(self, prefilling: list[Batch], decoding: list[Batch], now: float) -> None:
        """Take in which batches are running, and set `prefill_seconds`."""
        self._round = [batch for batch in self._round if batch in decoding]
        self._has_streams = bool(decoding)
        if not decoding or not prefilling:
            self._paused = self._decode_until = 0.0
            self.prefill_seconds = _SLICE_ALONE if prefilling else 0.0
            return
        self.prefill_seconds = 0.0
        if (self._round and self._decode_until) or now + self._step_seconds < self._decode_until:
            return
        prompts = max(1, sum(not each.request.sibling for batch in prefilling for each in batch.sequences))
        left = _SLICE_BESIDE_STREAMS * min(prompts, _MOST_PROMPTS) - self._paused
        if left >= _SLICE_BESIDE_STREAMS / 2:  # a shorter chunk would be mostly fixed cost
            self.prefill_seconds = min(left, _SLICE_ALONE)
        else:
            streams = sum(len(batch.sequences) for batch in decoding)
            share = min(_STREAM_SHARE * streams / prompts, _MOST_STREAM_SHARE)
            self._round = decoding[:]
            self._decode_until, self._paused = now + share * self._paused, 0.0

    def next_prefill(self, ready: Iterable[Batch]) -> Batch:
        """The batch that is nearest to its first token, and now and then the oldest."""
        if (self._chunks + 1) % _OLDEST_EVERY:
            return min(ready, key=lambda batch: max(each.shortest_wait for each in batch.sequences))
        return min(ready, key=lambda batch: min(each.request.arrival for each in batch.sequences))

    def take_turn(self, decoding: list[Batch]) -> Batch:
        """The decoding batch whose turn it is."""
        self._round = [batch for batch in self._round if batch in decoding] or decoding[:]
        return self._round.pop(0)

    def overlap_deadline(self, prefilling: bool, several: bool, now: float, step_seconds: float) -> float:
        """Until when a decoding step may start its batch's next pass, so that both end within the slice."""
        end = now + min(_STEPS_PER_SLICE * step_seconds, _LONGEST_DECODE_SLICE) if several else math.inf
        return (min(end, self._decode_until) if prefilling else end) - 2 * step_seconds

    def charge_prefill(self, seconds: float) -> None:
        self._chunks += 1
        self._paused += seconds if self._has_streams else 0.0

    def charge_step(self, seconds: float) -> None:
        self._step_seconds = seconds
