"""Says what requests wait for, in words that complete "it waits for", for the log, `ps` and the page."""

import logging
from collections.abc import Callable, Iterable

from .memory.planner import MemoryPlan
from .records import State
from .requests.job import Job
from .worker import Worker

log = logging.getLogger(__name__)


class WaitReasons:
    def __init__(self, name: Callable[[Worker], str]) -> None:
        self._name = name
        self._reasons: dict[Worker, str] = {}

    def update(self, workers: Iterable[Worker], plan: MemoryPlan[Worker]) -> None:
        reasons = {
            worker: self._reason(worker, plan) for worker in workers if worker.jobs.waiting or worker.stalled
        }
        for worker, reason in reasons.items():
            if reason != self._reasons.get(worker):
                log.info("%s: requests wait for %s", self._name(worker), reason)
        self._reasons = reasons

    def of(self, job: Job, worker: Worker) -> str | None:
        if not job.ticket or worker.stalled:
            return self._reasons.get(worker)
        accepted_and_queued = job.phase() == "queued" and job.usage().prompt_tokens
        return "memory, held by running requests" if accepted_and_queued and worker.memory_full else None

    def _reason(self, worker: Worker, plan: MemoryPlan[Worker]) -> str:
        if blockers := plan.blocked.get(worker):
            return "memory, held by " + ", ".join(map(self._name, blockers))
        if worker in plan.hold and (ahead := [w for w, others in plan.blocked.items() if worker in others]):
            return f"{', '.join(map(self._name, ahead))} to have a turn at the memory"
        if worker.state is State.STOPPING or worker.unloading:
            return "the model to unload and load again"
        if worker.state is State.READY:
            return "memory" if worker.stalled or worker in plan.hold else "a request that is tried alone"
        return "the model to load"
