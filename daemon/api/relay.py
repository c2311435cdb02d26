"""Runs a generation and sends its reply, streamed or whole, as a dialect's `Writer` encodes it."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any, Protocol

from aiohttp import web
from msgspec.structs import replace

from ...protocol.errors import RequestError
from ...protocol.generation import Generation
from ..pool import POOL, Pool, Stream
from .checks import checked
from .errors import as_request_error
from .output import Output, join, without_broken_calls
from .prompts import admit_prompts
from .wire import json_response, stream_response

# Just under the pool's two quiet seconds, so that each of its empty batches becomes a ping.
PING_SECONDS = 1.9
_OPEN_SECONDS = 3.5


class Writer(Protocol):
    """Encodes one reply. `start` comes first, then either `whole` or the parts of a stream."""

    content_type: str

    def start(self, request_id: str, prompt_tokens: int) -> bytes: ...

    def write(self, output: Output) -> bytes: ...

    def ping(self) -> bytes:
        """An event that adds nothing. Clients ignore SSE comments for their idle timers, or choke on them."""
        ...

    def end(self) -> bytes: ...

    def fail(self, error: RequestError) -> bytes:
        """Ends a stream so that no client can take it for complete."""
        ...

    def whole(self, outputs: list[Output]) -> Any:
        """May run on another thread."""
        ...


async def relay(
    request: web.Request,
    model: str,
    generations: Sequence[Generation],
    writer: Writer,
    *,
    streamed: bool,
    keep_alive: float | None = None,
) -> web.StreamResponse:
    """Several generations run together, and their choices are numbered on from one to the next."""
    pool, choices = request.app[POOL], generations[0].choices
    prompts = await admit_prompts(request, model, [generation.prompt for generation in generations])
    generations = [replace(each, prompt=prompt) for each, prompt in zip(generations, prompts, strict=True)]
    with ExitStack() as stack:
        streams = [
            stack.enter_context(pool.generate(model, generation, keep_alive)) for generation in generations
        ]
        accepted = await _await_acceptance(pool, streams, streamed)
        opening = writer.start(streams[0].id, sum(stream.prompt_tokens for stream in streams))
        if not streamed:
            outputs = await _collect(streams, choices)
            slow = any(output.logprobs for output in outputs)  # encoding them would hold up other streams
            whole = await asyncio.to_thread(writer.whole, outputs) if slow else writer.whole(outputs)
            return json_response(whole, headers={"X-Request-Id": streams[0].id})

        response = stream_response(writer.content_type, streams[0].id)
        with suppress(ConnectionError):  # the client left; leaving the stack cancels its work
            await response.prepare(request)
            await response.write(opening if accepted else opening + writer.ping())
            await response.write(await _forward(streams, choices, writer, response))
        return response


async def _await_acceptance(pool: Pool, streams: list[Stream], streamed: bool) -> bool:
    """No header is sent until every prompt is accepted, so that a refusal is an ordinary HTTP error.

    The exception is a stream that goes on waiting for memory or a load: its client must hear something.
    """
    began = monotonic()
    for stream in streams:
        while not await stream.accepted():
            if streamed and monotonic() - began >= _OPEN_SECONDS and pool.waiting_for(stream):
                return False
    return True


async def _collect(streams: list[Stream], choices: int) -> list[Output]:
    outputs = []
    for index, stream in enumerate(streams):
        whole = [event async for events in stream for event in events]
        outputs += await checked(stream, join(whole, index * choices))
    return sorted(map(without_broken_calls, outputs), key=lambda output: output.choice)


async def _forward(
    streams: list[Stream], choices: int, writer: Writer, response: web.StreamResponse
) -> bytes:
    """Makes one write for each batch of events, and returns the bytes that end the stream."""
    written_at = monotonic()
    try:
        for index, stream in enumerate(streams):
            async for events in stream:
                data = b"".join(map(writer.write, await checked(stream, join(events, index * choices))))
                now = monotonic()
                if data or now - written_at >= PING_SECONDS:
                    written_at = now
                    await response.write(data or writer.ping())
        return writer.end()
    except ConnectionError:
        raise
    except Exception as error:
        return writer.fail(as_request_error(error))
