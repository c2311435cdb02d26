"""A generation, as the API reads it.

It keeps the tokens that each choice has produced, and a worker that is given them carries on from there.
That one mechanism resumes a reply after a crash, and takes it off the worker while its reader lags
or another model has its turn at the memory.
"""

from array import array
from collections.abc import Callable

from msgspec.structs import replace

from ....protocol.commands import Command, Generate
from ....protocol.errors import RequestError
from ....protocol.events import Accepted, Delta, Finished, Progress, RequestEvent, Usage
from ....protocol.generation import Generation, Sent
from ...catalog.catalog import ServedModel
from ..records import Phase
from .job import Job

StreamEvent = Progress | Delta | Finished

_QUIET_SECONDS = 2
_BACKLOG_EVENTS = 4096  # about a megabyte, on top of what the socket holds


class Stream(Job):
    def __init__(
        self,
        model: ServedModel,
        keep_alive: float | None,
        generation: Generation,
        resubmit: Callable[[Job], None],
    ) -> None:
        super().__init__(model, keep_alive, Generate(0, generation))
        self.prompt_tokens, self.choices = 0, generation.choices
        self._generation, self._resubmit = generation, resubmit
        self._tokens = [array("i") for _ in range(generation.choices)]
        self._confidences = [array("d") for _ in range(generation.choices)]
        self._finished: dict[int, Finished] = {}
        self._progress = Progress(0, 0, 0)
        self._backlog: list[StreamEvent] = []
        self._backlog_limit = (
            _BACKLOG_EVENTS // (1 + (generation.top_logprobs or 0)) + 64 * generation.choices
        )
        self.lagging = False  # it is off the worker until its reader catches up
        self._resumed = False
        self._read_at = self._loop.time()
        self._quiet_timer = self._loop.call_later(_QUIET_SECONDS, self._end_quiet)

    async def accepted(self) -> bool:
        """Wait until a worker has accepted the prompt, or for some quiet seconds."""
        if not self.prompt_tokens and not self._error:
            await self._wait()
        if not self.prompt_tokens and self._error:
            raise self._error
        return bool(self.prompt_tokens)

    def close(self) -> None:
        self._quiet_timer.cancel()
        super().close()

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> list[StreamEvent]:
        """All that has arrived, or nothing after some quiet seconds."""
        if not self._backlog and self.outcome is None:
            if self.lagging:
                self.lagging = False
                self._resubmit(self)
            if self.outcome is None:
                await self._wait()
        events, self._backlog = self._backlog, []
        if not events and self.outcome:
            raise self._error or StopAsyncIteration
        self._read_at = self._loop.time()
        return events

    def begin_attempt(self) -> Command | None:
        if any(self._tokens):
            self._resumed = True
            sent = [Sent(list(t), list(c)) for t, c in zip(self._tokens, self._confidences, strict=True)]
            self._command = replace(self._command, generation=replace(self._generation, resume=tuple(sent)))
        return super().begin_attempt()

    def deliver(self, event: RequestEvent) -> None:
        if type(event) is Delta:  # once per token, so it comes first and does little
            self._tokens[event.choice].extend(event.tokens)
            if event.confidences:
                self._confidences[event.choice].extend(event.confidences)
            if self._first_token_seconds is None:
                self._first_token_seconds = self._age()
            self._backlog.append(event)
            if len(self._backlog) > self._backlog_limit:
                self.lagging = True
                self._detach(cancel=True)
        elif isinstance(event, Progress) and not self._resumed:
            self._progress = event
            self._backlog.append(event)
        elif isinstance(event, Accepted):
            self.prompt_tokens = event.prompt_tokens
            self._command = replace(self._command, accepted_context=event.context)
        elif isinstance(event, Finished) and event.choice not in self._finished:
            if self._resumed:
                self._restate(event.usage)
            self._finished[event.choice] = event
            self._backlog.append(event)
            if len(self._finished) == len(self._tokens):
                self.end(self._finished[0].reason, by_worker=True)
        else:
            super().deliver(event)
        self._wake()

    def reject(self, error: RequestError) -> None:
        """The reader has found fault with the reply, which the worker may already have finished."""
        self.fail(error)
        self.outcome = error.fault.value

    def usage(self) -> Usage:
        usage = Usage.of_choices([finished.usage for finished in self._finished.values()])
        usage.prompt_tokens = self.prompt_tokens
        usage.completion_tokens += sum(len(t) for i, t in enumerate(self._tokens) if i not in self._finished)
        if not self._finished:
            usage.cached_tokens = self._progress.cached_tokens
        return usage

    def _restate(self, usage: Usage) -> None:
        """Corrects a resumed reply's usage: its last worker saw only part, and counts the rest as cached."""
        first_token = self._first_token_seconds or 0.0
        usage.cached_tokens = self._progress.cached_tokens
        usage.prompt_seconds = first_token - (self._queue_seconds or 0.0)
        usage.decode_seconds = self._age() - first_token

    def phase(self) -> Phase:
        if self.ticket and any(self._tokens):
            return "decode"
        return "prefill" if self.ticket and self._progress.id == self.ticket else "queued"

    def _computed_tokens(self) -> int:
        return self.prompt_tokens if any(self._tokens) else self._progress.computed_tokens

    def _end_quiet(self) -> None:
        """Wakes a reader that has waited long. One repeating timer is cheaper than a timeout per token."""
        left = self._read_at + _QUIET_SECONDS - self._loop.time()
        if left < 0.01:
            self._wake()
            left = _QUIET_SECONDS
        self._quiet_timer = self._loop.call_later(left, self._end_quiet)
