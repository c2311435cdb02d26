"""A transcription, as the API reads it. It keeps its position, so it resumes after a crash or a pause."""

import asyncio
from collections.abc import AsyncIterator

from msgspec.structs import replace

from ....protocol.commands import Transcribe
from ....protocol.errors import RequestError
from ....protocol.events import Failed, RequestEvent, Transcribed, Usage
from ...catalog.catalog import ServedModel
from ..records import Phase
from .job import Job


class Transcript(Job):
    operation = "transcribe"

    def __init__(self, model: ServedModel, command: Transcribe) -> None:
        super().__init__(model, keep_alive=None)
        self._next, self._usage = command, Usage()
        self._windows: asyncio.Queue[Transcribed | RequestError] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[Transcribed]:
        while isinstance(window := await self._windows.get(), Transcribed):
            yield window
            if window.last:
                return
        raise window

    def deliver(self, event: RequestEvent) -> None:
        if isinstance(event, Failed):
            self.fail(RequestError(event.message, event.fault))
        elif isinstance(event, Transcribed):
            self._next = replace(self._next, position=event.position)
            self._usage.completion_tokens += sum(len(segment.tokens) for segment in event.segments)
            self._windows.put_nowait(event)
            if event.last:
                self.end("ok", by_worker=True)

    def fail(self, error: RequestError, outcome: str | None = None) -> None:
        self.end(outcome or error.fault.value)
        self._windows.put_nowait(error)

    def usage(self) -> Usage:
        return self._usage

    def phase(self) -> Phase:
        return "decode" if self.ticket else "queued"

    def _command(self) -> Transcribe:
        return replace(self._next, id=self.ticket)
