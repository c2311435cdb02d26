"""Runs a generation and sends its reply, streamed or whole, as a dialect's `Writer` encodes it."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from time import monotonic
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from ...protocol.errors import RequestError
from ...protocol.generation import Generation
from ...protocol.validation import check
from ..pool import POOL, Pool, Stream
from .errors import openai_error_event
from .fields import GenerationFields
from .output import Joiner, Output
from .prompts import admit_prompts
from .route import REQUEST_ID, send_stream
from .wire import EVENT_STREAM, json_response

# Just under the pool's two quiet seconds, so that each of its empty batches becomes a ping.
_PING_SECONDS = 1.9
_OPEN_SECONDS = 3.5  # a stream that waits this long for memory or a load starts, so its client hears of it


class Writer(ABC):
    """Encodes one reply. `start` comes first, then either `whole` or the parts of a stream."""

    content_type = EVENT_STREAM

    def start(self, request_id: str, prompt_tokens: int) -> bytes:
        return b""

    @abstractmethod
    def write(self, output: Output) -> bytes: ...

    @abstractmethod
    def ping(self) -> bytes:
        """An event that adds nothing. Clients ignore SSE comments for their idle timers, or choke on them."""

    def end(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        """Ends a stream so that no client can take it for complete."""
        return openai_error_event(error)

    @abstractmethod
    def whole(self, outputs: list[Output]) -> Any:
        """May run on another thread."""


async def relay(
    request: web.Request,
    body: GenerationFields,
    generations: list[Generation],
    writer: Writer,
    keep_alive: float | None = None,
) -> web.StreamResponse:
    """Several generations run together, and their choices are numbered on from one to the next."""
    pool = request.app[POOL]
    prompts = await admit_prompts(request, body.model, [generation.prompt for generation in generations])
    admitted = [replace(each, prompt=prompts[at], sibling=at > 0) for at, each in enumerate(generations)]
    with ExitStack() as stack:  # leaving it cancels whatever has not ended
        streams = [stack.enter_context(pool.generate(body.model, each, keep_alive)) for each in admitted]
        request[REQUEST_ID] = streams[0].id
        accepted = await _await_acceptance(pool, streams, body.stream)
        opening = writer.start(streams[0].id, sum(stream.prompt_tokens for stream in streams))
        if not body.stream:
            return json_response(await _whole(streams, writer))
        chunks = _chunks(streams, writer, opening if accepted else opening + writer.ping())
        return await send_stream(request, writer.content_type, chunks, writer.fail)


async def _await_acceptance(pool: Pool, streams: list[Stream], streamed: bool) -> bool:
    """A refused prompt raises here, before any header is sent. False if a stream cannot wait any longer."""
    began = monotonic()
    for stream in streams:
        while not await stream.accepted():
            if streamed and monotonic() - began >= _OPEN_SECONDS and pool.waiting_for(stream):
                return False
    return True


async def _whole(streams: list[Stream], writer: Writer) -> Any:
    outputs: list[Output] = []
    for index, stream in enumerate(streams):
        events = [event async for batch in stream for event in batch]
        outputs += await _checked(stream, Joiner(index * stream.choices).join(events))
    outputs.sort(key=lambda output: output.choice)
    if any(output.logprobs for output in outputs):  # encoding them would hold up other streams
        return await asyncio.to_thread(writer.whole, outputs)
    return writer.whole(outputs)


async def _chunks(streams: list[Stream], writer: Writer, opening: bytes) -> AsyncGenerator[bytes, None]:
    """One chunk, and so one write, for each batch of events."""
    yield opening
    written_at = monotonic()
    for index, stream in enumerate(streams):
        joiner = Joiner(index * stream.choices)
        async for events in stream:
            data = b"".join(map(writer.write, await _checked(stream, joiner.join(events))))
            now = monotonic()
            if data or now - written_at >= _PING_SECONDS:
                written_at = now
                yield data or writer.ping()
    yield writer.end()


async def _checked(stream: Stream, outputs: list[Output]) -> list[Output]:
    """Checks finished values against the schemas that a grammar enforced only in part."""
    try:
        for output in outputs:
            for arguments in output.checks:
                await check(*json.loads(arguments))
    except RequestError as error:
        stream.reject(error)
        raise
    return outputs
