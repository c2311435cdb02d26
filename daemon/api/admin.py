"""Health, and the routes by which the owner sees and steers the pool."""

from pathlib import Path
from typing import Annotated

from aiohttp import web
from pydantic import Field

from ...protocol.errors import RequestError
from ..catalog.checkpoint import Unusable
from ..catalog.live import LIVE_CONFIG
from ..config.file import ConfigError
from ..library.names import is_offered
from ..pool import POOL
from ..pool.records import ModelCard, State, Status
from . import removal
from .body import Body
from .fields import ModelName
from .guards import has_key
from .owner import require_owner_key, why_not_owner
from .wire import json_response


class ModelRequest(Body):
    model: ModelName


class LoadRequest(ModelRequest):
    keep_alive: float | None = None  # seconds; negative is for ever
    folder: Annotated[str, Field(pattern=r"^/[^\x00]*$")] | None = None  # where it is, if not on offer


class PinRequest(ModelRequest):
    pinned: bool = True


class CancelRequest(Body):
    id: str


async def health(request: web.Request) -> web.Response:
    pool = request.app[POOL]
    cards = pool.all_cards()
    status = pool.health(cards)
    answer: dict[str, object] = {"status": status}
    if has_key(request):
        shown = [card for card in cards if card.state is not State.STOPPED]
        answer["models"] = {card.name: {"state": card.state, "error": card.error} for card in shown}
    return json_response(answer, status=200 if status in ("ok", "degraded") else 503)


async def status(request: web.Request) -> Status:
    return request.app[POOL].status()


async def load(request: web.Request, body: LoadRequest) -> ModelCard:
    live = request.app[LIVE_CONFIG]
    if body.folder:
        require_owner_key(request, "a folder cannot be named")
    if not is_offered(live.catalog, body.model):
        await live.rescan()  # it may have just been pulled
    if not is_offered(live.catalog, body.model) and (body.folder or not why_not_owner(request)):
        try:
            await live.offer(body.model, Path(body.folder) if body.folder else None)
        except Unusable as error:
            raise RequestError(f"{body.model[:200]} cannot be loaded: {error}") from None
    await request.app[POOL].load(body.model, body.keep_alive)
    return request.app[POOL].card(body.model)


async def unload(request: web.Request, body: ModelRequest) -> ModelCard:
    await request.app[POOL].unload(body.model)
    if cause := request.app[LIVE_CONFIG].catalog.missing.get(body.model):
        return ModelCard.of_missing(body.model, cause)
    return request.app[POOL].card(body.model)


async def pin(request: web.Request, body: PinRequest) -> ModelCard:
    request.app[POOL].pin(body.model, body.pinned)
    if body.pinned:
        removal.call_off(request, body.model)
    return request.app[POOL].card(body.model)


async def cancel(request: web.Request, body: CancelRequest) -> dict[str, object]:
    request.app[POOL].cancel(body.id)
    return {"id": body.id, "cancelled": True}


async def reload(request: web.Request) -> dict[str, object]:
    live = request.app[LIVE_CONFIG]
    try:
        await live.reload()
    except ConfigError as error:
        raise RequestError(f"the old config stays in force: {error}") from None
    return {"models": list(live.catalog.models)}


async def rescan(request: web.Request) -> dict[str, object]:
    live = request.app[LIVE_CONFIG]
    await live.rescan()
    return {"models": list(live.catalog.models)}
