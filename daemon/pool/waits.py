"""Says what requests wait for, in words that complete "it waits for", for the log, `ps` and the page."""

from .memory.planner import MemoryPlan
from .records import State
from .requests.job import Job
from .worker import Worker


def worker_waits_for(worker: Worker, plan: MemoryPlan[Worker]) -> str | None:
    if not (worker.jobs.waiting or worker.stalled):
        return None
    if blockers := plan.blocked.get(worker):
        return "memory, held by " + ", ".join(other.label for other in blockers)
    if worker.held and (ahead := [other.label for other, each in plan.blocked.items() if worker in each]):
        return f"{', '.join(ahead)} to have a turn at the memory"
    if worker.state is State.STOPPING or worker.unloading:
        return "the model to unload and load again"
    if worker.state is State.READY:
        return "memory" if worker.stalled or worker.held else "a request that is tried alone"
    return "the model to load"


def job_waits_for(job: Job, worker: Worker) -> str | None:
    if not job.ticket or worker.stalled:
        return worker.waits_for
    accepted_and_queued = job.phase() == "queued" and job.usage().prompt_tokens
    return "memory, held by running requests" if accepted_and_queued and worker.memory_full else None
