"""The line of models that wait for memory, and the time slice in which each then cannot be paused."""

from dataclasses import dataclass
from typing import Generic

from .base_worker import BaseWorker, W

_BRIEF_SECONDS = 1  # a loaded model that gets its memory this soon has not waited, and earns no slice


@dataclass
class _TimeSlice:
    """A slice counts from the model's first new token, and lasts at least as long as it took to get there.

    So however slow loading and prefilling again are, they take no more than half of the time.
    """

    waiting_since: float
    granted: float
    resumed_at: tuple[str, int] | None  # the worker's `position` at that time
    began: float | None = None

    def has_caught_up(self, worker: BaseWorker) -> bool:
        return worker.ready and (self.resumed_at is None or worker.position != self.resumed_at)

    def is_over(self, now: float, seconds: float) -> bool:
        return self.began is not None and now - self.began >= max(seconds, self.began - self.granted)


class Line(Generic[W]):
    def __init__(self) -> None:
        self._since: dict[W, float] = {}
        self._slices: dict[W, _TimeSlice] = {}

    def update(self, waiting: list[W], now: float, slice_seconds: float) -> list[W]:
        """Returns the line, with the longest wait first."""
        for worker, time_slice in list(self._slices.items()):
            if time_slice.began is None and time_slice.has_caught_up(worker):
                time_slice.began = now
            if time_slice.is_over(now, slice_seconds) or not worker.resident:
                del self._slices[worker]
        since = {}
        for worker in waiting:
            # A model may learn its needs only in its slice. If it must then wait again, it keeps its place.
            time_slice = self._slices.get(worker)
            since[worker] = self._since.get(worker, time_slice.waiting_since if time_slice else now)
        self._since = since
        return sorted(since, key=since.__getitem__)

    def waited(self, worker: W, now: float) -> float:
        return now - self._since.get(worker, now)

    def has_slice(self, worker: W) -> bool:
        return worker in self._slices

    def leave(self, worker: W, now: float) -> None:
        """Takes a worker that has just got its memory out of the line, and starts its time slice."""
        since = self._since.pop(worker)
        if worker not in self._slices and (not worker.ready or now - since >= _BRIEF_SECONDS):
            self._slices[worker] = _TimeSlice(since, now, worker.position)
