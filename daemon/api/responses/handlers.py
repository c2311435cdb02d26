"""`/v1/responses`."""

import asyncio
from typing import Any

from aiohttp import web

from ....protocol.errors import RequestError
from ..relay import relay
from ..wire import json_response
from .items import MAX_ITEMS
from .request import ResponsesRequest
from .store import STORE, client_of
from .writer import ResponseWriter


async def create_response(request: web.Request, body: ResponsesRequest) -> web.StreamResponse:
    store = request.app[STORE]
    history = store.history(body.previous_response_id) if body.previous_response_id else []
    items = history + store.resolve(body.items())
    if len(items) > MAX_ITEMS:
        raise RequestError(f"input: with those of earlier responses, there are more than {MAX_ITEMS} items")
    toolbox = body.toolbox(items)
    loop, client = asyncio.get_running_loop(), client_of(request)

    def keep(response: dict[str, Any]) -> None:
        loop.call_soon_threadsafe(store.add, client, items, response)  # a writer may finish on another thread

    writer = ResponseWriter(body, toolbox, keep)
    return await relay(request, body, [body.generation(items, toolbox)], writer)


async def get_response(request: web.Request) -> web.Response:
    return json_response(request.app[STORE].response(request.match_info["id"]))


async def delete_response(request: web.Request) -> web.Response:
    request.app[STORE].delete(request.match_info["id"])
    return json_response({"id": request.match_info["id"], "object": "response", "deleted": True})
