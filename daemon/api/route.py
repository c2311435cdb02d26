"""A route whose handler declares its request model once, for validation and for the OpenAPI document."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from aiohttp import web

from ...protocol.heap import release_if_large
from ..catalog.live import LIVE_CONFIG
from .body import Body, read_body
from .fields import ModelFields


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST", "DELETE"]
    path: str
    handler: Callable[..., Awaitable[web.StreamResponse]]  # takes the request, and `body` if it has one
    summary: str
    stream_type: str | None = None  # the content type of its streamed reply
    form: type[Body] | None = None  # a multipart form that the handler reads itself, in place of `body`

    @property
    def body(self) -> type[Body] | None:
        return self.handler.__annotations__.get("body")

    def definition(self) -> web.RouteDef:
        model = self.body
        if model is None:
            return web.route(self.method, self.path, self.handler)

        async def with_body(request: web.Request) -> web.StreamResponse:
            body, live = await read_body(request, model), request.app[LIVE_CONFIG]
            name = getattr(body, "model", None)
            if name or isinstance(body, ModelFields):
                await live.check_files(name, body.kind if isinstance(body, ModelFields) else None)
            if isinstance(body, ModelFields) and not name:
                body.model = live.catalog.find(None, body.kind).name
            return await self.handler(request, body)

        async def releasing_memory(request: web.Request) -> web.StreamResponse:
            try:
                return await with_body(request)
            finally:
                release_if_large(request.content.total_bytes)

        return web.route(self.method, self.path, releasing_memory)
