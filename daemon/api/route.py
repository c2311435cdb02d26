"""What surrounds a handler: its request model, declared once, and the ways in which its reply leaves."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Literal, TypeVar

from aiohttp import web

from ...protocol.commands import Query
from ...protocol.errors import RequestError
from ...protocol.events import Answer
from ...protocol.heap import release_if_large
from ..catalog.live import LIVE_CONFIG
from ..pool import POOL
from .body import Body, read_body
from .errors import as_request_error
from .fields import ModelFields
from .wire import json_response

REQUEST_ID = web.RequestKey("id", str)  # names the request's line in the log, and is sent as X-Request-Id

A = TypeVar("A", bound=Answer)


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST", "DELETE"]
    path: str
    # It takes the request, and `body` if it has one. It returns a response, or data to be sent as JSON.
    handler: Callable[..., Awaitable[object]]
    summary: str
    stream_type: str | None = None  # the content type of its streamed reply
    form: type[Body] | None = None  # a multipart form that the handler reads itself, in place of `body`

    @property
    def body(self) -> type[Body] | None:
        return self.handler.__annotations__.get("body")

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if self.body is None:
            return _response(request, await self.handler(request))
        reply_bytes = 0
        try:
            response = _response(request, await self.handler(request, await _read(request, self.body)))
            reply_bytes = response.content_length or 0
            return response
        finally:
            release_if_large(request.content.total_bytes + reply_bytes)


async def ask(
    request: web.Request, model: str, query: Query, expected: type[A], keep_alive: float | None = None
) -> A:
    """Runs a request that a worker answers in one piece."""
    request[REQUEST_ID] = secrets.token_hex(12)
    answer = await request.app[POOL].ask(model, query, request[REQUEST_ID], keep_alive)
    assert isinstance(answer, expected)
    return answer


async def send_stream(
    request: web.Request,
    content_type: str,
    chunks: AsyncGenerator[bytes, None],
    encode_error: Callable[[RequestError], bytes],
) -> web.StreamResponse:
    """The headers wait for the first chunk, so an error before it is an ordinary HTTP error."""
    headers = {"Content-Type": content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    async with aclosing(chunks):
        first = await anext(chunks)
        response = _response(request, web.StreamResponse(headers=headers))
        with suppress(ConnectionError):  # the client left
            await response.prepare(request)
            await response.write(first)
            try:
                async for chunk in chunks:
                    await response.write(chunk)
            except ConnectionError:
                raise
            except Exception as error:
                await response.write(encode_error(as_request_error(error)))
    return response


async def _read(request: web.Request, model: type[Body]) -> Body:
    """Also brings the model that the body names up to date with its files, or fills in a missing name."""
    body, live = await read_body(request, model), request.app[LIVE_CONFIG]
    if isinstance(body, ModelFields):
        await live.check_files(body.model, body.kind)
        body.model = body.model or live.catalog.find(None, body.kind).name
    elif name := getattr(body, "model", None):
        await live.check_files(name)
    return body


def _response(request: web.Request, reply: object) -> web.StreamResponse:
    response = reply if isinstance(reply, web.StreamResponse) else json_response(reply)
    if REQUEST_ID in request:
        response.headers["X-Request-Id"] = request[REQUEST_ID]
    return response
