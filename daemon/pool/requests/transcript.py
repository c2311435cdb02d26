"""A transcription, as the API reads it. It keeps its position, so it resumes after a crash or a pause."""

from collections import deque
from collections.abc import AsyncIterator

from msgspec.structs import replace

from ....protocol.commands import Transcribe
from ....protocol.events import RequestEvent, Transcribed
from ...catalog.catalog import ServedModel
from ..records import Phase
from .job import Job


class Transcript(Job):
    def __init__(self, model: ServedModel, command: Transcribe) -> None:
        super().__init__(model, None, command)
        self._windows = deque[Transcribed]()

    async def __aiter__(self) -> AsyncIterator[Transcribed]:
        while self._windows or self.outcome is None:
            if self._windows:
                yield self._windows.popleft()
            else:
                await self._wait()
        await self.ended()

    def deliver(self, event: RequestEvent) -> None:
        if isinstance(event, Transcribed):
            self._command = replace(self._command, position=event.position)
            self._usage.completion_tokens += sum(len(segment.tokens) for segment in event.segments)
            self._windows.append(event)
            if event.last:
                self.end("ok", by_worker=True)
            self._wake()
        else:
            super().deliver(event)

    def phase(self) -> Phase:
        return "decode" if self.ticket else "queued"
