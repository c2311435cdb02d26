"""Deleting a downloaded model, or a profile. Until its files begin to go, a removal can be called off."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web

from ...protocol.errors import Fault, RequestError
from ..catalog.discovery import hugging_face_cache
from ..catalog.live import LIVE_CONFIG, LiveConfig
from ..config.edit import own_tables
from ..config.file import ConfigError
from ..library.child import child_command
from ..library.names import hub_name
from ..library.stored import StoredModel, removable, removable_tables
from ..pool import POOL
from .errors import as_request_error
from .library import busy, run_child
from .ollama.models import OllamaModelRequest
from .owner import require_owner
from .profiles import editing
from .wire import json_response, success

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


@dataclass
class Removal:
    task: asyncio.Task[None] | None = None
    names: list[str] = field(default_factory=list)  # that are served from its files
    waiting_for: str | None = "its files to be found"  # None once it is too late to stop
    error: str | None = None


REMOVALS = web.AppKey("removals", dict[str, Removal])  # those of `/admin/remove`, until they succeed


class RemoveRequest(OllamaModelRequest):
    dry_run: bool = False  # only say what would be deleted, and what depends on it
    cancel: bool = False  # call a removal off, or forget its failure


async def delete(request: web.Request, body: OllamaModelRequest) -> web.Response:
    """Ollama's: it answers at the end, and a client that leaves calls it off."""
    require_owner(request, "models cannot be deleted")
    await _remove(request, body.model, Removal())
    return success()


async def remove(request: web.Request, body: RemoveRequest) -> web.Response:
    """The page's: it answers at once, and the removal goes on without its client."""
    require_owner(request, "models cannot be deleted")
    live, removals, name = request.app[LIVE_CONFIG], request.app[REMOVALS], body.model
    if body.cancel:
        if name not in removals or not (removals[name].waiting_for or removals[name].error):
            raise RequestError(f"the removal of {name[:200]} is over, or too far on to be called off")
        call_off(request, name)
        return success()
    stored = await _find(live, name)
    plan = {"size": None, "dependents": []}
    if stored:
        size = await asyncio.to_thread(lambda: stored.size)
        plan = {"size": size, "dependents": stored.dependents(name, live.catalog)}
    if not body.dry_run and (name not in removals or removals[name].error):
        removal = removals[name] = Removal()
        removal.task = asyncio.create_task(_remove_in_background(request, name, removal))
    return json_response(plan | {"in_config": name in live.config.models.keys() - own_tables(live.text)})


def call_off(request: web.Request, model: str) -> None:
    removals = request.app[REMOVALS]
    for name, removal in list(removals.items()):
        if model in (name, *removal.names) and removal.task and (removal.waiting_for or removal.error):
            removal.task.cancel()
            del removals[name]


def removable_names(live: LiveConfig) -> list[str]:
    """Profiles of mlxd's own, and models in the Hugging Face cache. It touches no disk, as the page polls."""
    folders = (live.catalog.on_disk or {}).items()
    stored = (name for name, folder in folders if folder.is_relative_to(hugging_face_cache()))
    return [*stored, *_tables(live)]


def _tables(live: LiveConfig) -> set[str]:
    return removable_tables(live.text, live.config, live.catalog)


async def _find(live: LiveConfig, name: str) -> StoredModel | None:
    """None where there is only a table to delete."""
    if name.removesuffix(":latest") in _tables(live):
        return None
    return await asyncio.to_thread(removable, name, live.config, live.home)


async def _remove_in_background(request: web.Request, name: str, removal: Removal) -> None:
    try:
        await _remove(request, name, removal)
        del request.app[REMOVALS][name]
    except Exception as error:
        removal.error = as_request_error(error).message


async def _remove(request: web.Request, reference: str, removal: Removal) -> None:
    live, pool = request.app[LIVE_CONFIG], request.app[POOL]
    if not (stored := await _find(live, reference)):
        async with editing(request):
            if (name := reference.removesuffix(":latest")) not in _tables(live):
                raise RequestError(f"{name} changed in config.toml meanwhile", Fault.UNKNOWN_MODEL)
            removal.waiting_for = None
            await live.write_table(name, None)
        return
    with busy(request, name := hub_name(reference)):
        removal.names = [card.name for card in pool.all_cards() if stored.holds(card.folder)]
        # The model serves on while it waits for these, so calling the removal off has nothing to undo.
        awaited = {each.id for each in pool.status().requests if each.model in removal.names}
        while awaited := awaited & {each.id for each in pool.status().requests}:
            removal.waiting_for = f"{len(awaited)} running request{'s' * (len(awaited) > 1)} to end"
            await asyncio.sleep(_POLL_SECONDS)
        removal.waiting_for = "the model to unload"
        for card in {card.worker: card for card in pool.all_cards()}.values():  # names can share a worker
            if stored.holds(card.folder):
                await pool.unload(card.name)
        removal.waiting_for = None
        await asyncio.shield(_delete_files(live, name))  # a client that leaves must not leave half a model


async def _delete_files(live: LiveConfig, name: str) -> None:
    async for _ in run_child(child_command("remove", name=name)):
        pass
    log.info("deleted %s", name)
    await live.rescan()
    async with live.edit_lock:
        with suppress(ConfigError):  # then its table shows as a missing model, and can be removed later
            if name in own_tables(live.text):
                await live.write_table(name, None)
