"""The jobs of one worker: which wait, which its process has, and which are blamed when it crashes."""

import time
from collections.abc import Callable

from ....protocol.codec import encode
from ....protocol.commands import Cancel
from ....protocol.errors import Fault, RequestError
from .job import Job

_SUSPECT_CRASHES = 2  # a job that has seen this many runs alone, on trial
_MOST_CRASHES = 5  # whatever the cause seems to be: a kill may be the system's answer to the job's memory
_TRIAL_SECONDS = 10  # a suspect that runs alone for this long is cleared, so that it holds up nobody for long


class JobQueue:
    def __init__(self, send: Callable[[bytes], None], on_leave: Callable[[Job], None]) -> None:
        self.waiting: dict[Job, None] = {}  # an ordered set
        self.active: dict[int, Job] = {}  # by ticket
        self.files = ""  # the stamp of the files that the process loaded. A reply cannot resume on others
        self._send, self._on_leave = send, on_leave
        self._on_trial: Job | None = None
        self._trial_began = 0.0
        self._trial_tokens = 0

    def __len__(self) -> int:
        return len(self.waiting) + len(self.active)

    def __contains__(self, job: Job) -> bool:
        return job in self.waiting or job.ticket in self.active

    @property
    def interrupted(self) -> bool:
        """Some job was running when it was paused or its process crashed, and has yet to resume."""
        return any(job.begun for job in self.waiting)

    def oldest(self) -> Job | None:
        return min((*self.active.values(), *self.waiting), key=lambda job: job.arrived, default=None)

    def add(self, job: Job) -> None:
        job.leave, job.crashes = self._leave, 0
        self.waiting[job] = None

    def dispatch(self, *, admit_new: bool) -> None:
        """Give the process all that may run now. Suspects go first, and alone."""
        while self.waiting and not self._on_trial:
            suspect = next((job for job in self.waiting if job.crashes >= _SUSPECT_CRASHES), None)
            if suspect is None:
                for job in [job for job in self.waiting if admit_new or job.begun]:
                    self._start(job)
                return
            self._on_trial, self._trial_began = suspect, time.monotonic()
            self._trial_tokens = suspect.usage().completion_tokens
            self._start(suspect)

    def review_trial(self) -> bool:
        """Clear a suspect that has run well alone for some time. True if the next one may start."""
        job = self._on_trial
        if job is None or time.monotonic() - self._trial_began < _TRIAL_SECONDS or not self._advanced(job):
            return False
        job.crashes, self._on_trial = _SUSPECT_CRASHES - 1, None
        if any(other.crashes >= _SUSPECT_CRASHES for other in self.waiting):
            self._recall(job, cancel=True)
            self.waiting[job] = None
        return True

    def after_crash(self, cause: str, from_outside: bool) -> None:
        """Count the crash against every running job, and fail a suspect that made no new token alone.

        A resumed reply repeats its work, so one that causes crashes never gets past the same token.
        """
        for job in self.active.values():
            job.crashes += 1
        if job := self._on_trial:
            may_be_innocent = from_outside or self._advanced(job)
            if not may_be_innocent or job.crashes >= _MOST_CRASHES:
                message = (
                    f"the worker of {job.model.name} was lost {job.crashes} times during this request, "
                    f"also when it ran alone. The last time, {cause}"
                )
                job.fail(RequestError(message, Fault.INTERNAL))
        self.pause()

    def pause(self) -> None:
        """The process is leaving. Its jobs go to the front, for the next one."""
        paused = list(self.active.values())
        for job in paused:
            self._recall(job, cancel=False)
        self.waiting, self._on_trial = dict.fromkeys(paused) | self.waiting, None

    def refuse(self, message: str, keep_begun: bool) -> None:
        for job in (*self.active.values(), *self.waiting):
            if not (keep_begun and job.begun):
                job.fail(RequestError(message, Fault.UNAVAILABLE))

    def _advanced(self, on_trial: Job) -> bool:
        return on_trial.usage().completion_tokens > self._trial_tokens

    def _start(self, job: Job) -> None:
        del self.waiting[job]
        if job.files not in (None, self.files) and job.usage().completion_tokens:
            message = (
                f"the files of {job.model.name} were replaced, so this reply cannot resume: send it again"
            )
            job.fail(RequestError(message, Fault.UNAVAILABLE))
            return
        job.files = self.files
        if (command := job.begin_attempt()) is None:
            job.end("ok")
            return
        try:
            message = encode(command)
        except (OverflowError, RecursionError, UnicodeError) as error:
            job.fail(RequestError(f"the request holds a value that is too large, deep or malformed: {error}"))
            return
        self.active[job.ticket] = job
        self._send(message)

    def _recall(self, job: Job, *, cancel: bool) -> None:
        if self.active.pop(job.ticket, None) and cancel:
            self._send(encode(Cancel(job.ticket)))
        job.ticket = 0

    def _leave(self, job: Job, cancel: bool) -> None:
        self.waiting.pop(job, None)
        self._recall(job, cancel=cancel)
        if job is self._on_trial:
            self._on_trial = None
        self._on_leave(job)
