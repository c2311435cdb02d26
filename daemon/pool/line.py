"""The line of models that wait for memory, and the time slice in which each then cannot be paused."""

from dataclasses import dataclass

from .records import State
from .requests.job import Job
from .worker import Worker

_BRIEF_SECONDS = 1  # a loaded model that gets its memory this soon has not waited, and earns no slice


@dataclass
class _TimeSlice:
    """A slice counts from the model's first new token, and lasts at least as long as it took to get there.

    So however slow loading and prefilling again are, they take no more than half of the time.
    """

    waiting_since: float
    granted: float
    resumed: Job | None  # the oldest request, if it was paused
    resumed_at_token: int
    began: float | None = None

    def has_caught_up(self, worker: Worker) -> bool:
        job = self.resumed
        behind = job and job in worker.jobs and job.usage().completion_tokens <= self.resumed_at_token
        return worker.state is State.READY and not behind

    def is_over(self, now: float, seconds: float) -> bool:
        return self.began is not None and now - self.began >= max(seconds, self.began - self.granted)


class Line:
    def __init__(self) -> None:
        self._since: dict[Worker, float] = {}
        self._slices: dict[Worker, _TimeSlice] = {}

    def update(self, waiting: list[Worker], now: float, slice_seconds: float) -> list[Worker]:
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

    def waited(self, worker: Worker, now: float) -> float:
        return now - self._since.get(worker, now)

    def has_slice(self, worker: Worker) -> bool:
        return worker in self._slices

    def leave(self, worker: Worker, now: float) -> None:
        """Takes a worker that has just got its memory out of the line, and starts its time slice."""
        since = self._since.pop(worker)
        if worker not in self._slices and (worker.state is State.STARTING or now - since >= _BRIEF_SECONDS):
            job = worker.jobs.oldest()
            resumed = job if job and job.begun else None
            tokens = resumed.usage().completion_tokens if resumed else 0
            self._slices[worker] = _TimeSlice(since, now, resumed, tokens)
