"""`/v1/responses`."""

from aiohttp import web

from ....protocol.errors import RequestError
from ..relay import relay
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
    writer = ResponseWriter(body, toolbox)
    try:
        return await relay(request, body, [body.generation(items, toolbox)], writer)
    finally:  # a client may leave as soon as it has the last event
        if body.store and writer.response["status"] in ("completed", "incomplete"):
            store.add(client_of(request), items, writer.response)


async def get_response(request: web.Request) -> dict[str, object]:
    return request.app[STORE].response(request.match_info["id"])


async def delete_response(request: web.Request) -> dict[str, object]:
    request.app[STORE].delete(request.match_info["id"])
    return {"id": request.match_info["id"], "object": "response", "deleted": True}
