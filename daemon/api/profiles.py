"""A model's settings, and profiles, written to `config.toml`: for the page, and on Ollama's routes."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, ClassVar

from aiohttp import web
from pydantic import Field

from ...protocol.errors import Fault, RequestError
from ..catalog.discovery import find_models, search_folders
from ..catalog.live import LIVE_CONFIG, LiveConfig
from ..config.edit import EDITABLE, own_tables, written_tables
from ..config.file import spelled_as, validate
from ..config.schema import ModelSettings
from ..library.names import is_offered
from .body import Body
from .fields import FOREIGN_FIELDS, ModelName
from .ollama.models import OllamaModelRequest
from .owner import require_owner
from .wire import success

_NAME = re.compile(r"\w[\w.-]{0,99}(/\w[\w.-]{0,99}){0,2}(:\w[\w.-]{0,99})?")  # so it is never a path
_MAX_SYSTEM = 100_000  # characters. tomlkit parses about 300,000 a second, on the event loop
_OLLAMA_KEYS = {"num_predict": "max_tokens", "num_ctx": "context", "repeat_penalty": "repetition_penalty"}
_LIFTED = {"num_predict": None, "seed": None, "top_k": 0}  # what Ollama's -1 and -2 stand for
_RUNNER_OPTIONS = {"num_batch", "num_gpu", "num_keep", "num_thread", "main_gpu", "use_mmap", "use_mlock"}


class SettingsRequest(Body):
    model: ModelName
    settings: dict[str, Any] = Field(default={}, description="The keys to change. `null` removes one")
    previous: dict[str, Any] = Field(default={}, description="Values that the table must still have")
    profile: ModelName | None = Field(default=None, description="Make a profile of this name instead")


class CreateRequest(OllamaModelRequest):
    unsupported: ClassVar = dict.fromkeys(
        ("adapters", "files", "messages", "modelfile", "path", "quantize", "remote_host", "template"),
        ("", [], {}),
    )

    source: ModelName = Field(alias="from")
    system: str = ""
    parameters: dict[str, Any] = {}


class CopyRequest(Body):
    source: ModelName
    destination: ModelName


async def settings(request: web.Request, body: SettingsRequest) -> dict[str, Any]:
    """Answers with the keys that the model's table states, and with the values that are in force."""
    async with editing(request) as live:
        name = _table_name(live, body.model)
        stated = written_tables(live.text).get(name, {})
        if stale := [key for key in EDITABLE if body.previous.get(key, stated.get(key)) != stated.get(key)]:
            raise RequestError(f"{', '.join(stale)} changed in config.toml meanwhile, so nothing was written")
        if body.profile:
            name = await _save(live, body.profile, name, body.settings, replace=False)
        elif body.settings:
            await _save(live, name, name, body.settings)
        stated, in_force = written_tables(live.text).get(name, {}), live.catalog.find(name).settings
        return {
            "stated": {key: stated[key] for key in EDITABLE if key in stated},
            "in_force": {key: getattr(in_force, key) for key in EDITABLE},
        }


async def create(request: web.Request, body: CreateRequest) -> web.Response:
    changes: dict[str, Any] = {"system": body.system} if body.system else {}
    for key, value in body.parameters.items():
        if key not in _RUNNER_OPTIONS and value not in FOREIGN_FIELDS.get(key, ()):
            changes[_OLLAMA_KEYS.get(key, key)] = _LIFTED.get(key, value) if value in (-1, -2) else value
    async with editing(request) as live:
        source = _table_name(live, body.source)
        _check_not_inherited(live, source, [key for key in EDITABLE if changes.get(key, 0) is None])
        await _save(live, body.model, source, changes)
    return success()


async def copy(request: web.Request, body: CopyRequest) -> web.Response:
    async with editing(request) as live:
        await _save(live, body.destination, _table_name(live, body.source), {})
    return success()


@asynccontextmanager
async def editing(request: web.Request) -> AsyncIterator[LiveConfig]:
    """One block runs at a time, and starts with the file's own text in force."""
    require_owner(request, "settings and profiles cannot be changed")
    live = request.app[LIVE_CONFIG]
    async with live.edit_lock:
        await live.catch_up()
        yield live


def _table_name(live: LiveConfig, model: str) -> str:
    if not is_offered(live.catalog, model):
        raise RequestError(f"model {model[:200]!r} not found among those on offer", Fault.UNKNOWN_MODEL)
    name = live.catalog.find(model).name
    return live.config.alias_owners.get(name, name)


def _check_not_inherited(live: LiveConfig, source: str, emptied: list[str]) -> None:
    """A table cannot say that a key has no value, so one that is stated further up would stay in force."""
    stated = written_tables(live.text).get(source, {})
    for key in emptied:
        base = stated.get("model", "") if key in stated else source
        if is_offered(live.catalog, base) and getattr(live.catalog.find(base).settings, key) is not None:
            raise RequestError(f"a profile of {base} inherits its `{key}`: give another value")


async def _save(
    live: LiveConfig, name: str, source: str, changes: dict[str, Any], replace: bool = True
) -> str:
    """Changes the source's own table if `name` is the source's, and otherwise makes a profile of it."""
    if refused := [key[:100] for key in changes if key not in EDITABLE]:
        raise RequestError(f"`{refused[0]}` cannot be set over HTTP. These keys can: {', '.join(EDITABLE)}")
    given = {key: value for key, value in changes.items() if value is not None}
    if len(validate(ModelSettings, given, "the settings").system or "") > _MAX_SYSTEM:
        raise RequestError(f"a `system` that is set over HTTP may have {_MAX_SYSTEM:,} characters")
    keys, own = written_tables(live.text).get(source, {}), own_tables(live.text)
    if replace and name.removesuffix(":latest") == source.removesuffix(":latest"):
        name = source
    else:
        name = name.removesuffix(":latest")
        if not (replace and name in own and live.config.models[name].model):
            await _check_new_name(live, name)
        if source in own and "model" in keys:
            # As in Ollama, the copy of a profile does not depend on it, so copying and deleting renames one.
            keys = keys | {"pinned": None}
        elif inherited := sorted(keys.keys() & changes.keys() - given.keys() - {"pinned"}):
            raise RequestError(f"a profile of {source} inherits its `{inherited[0]}`: give another value")
        else:
            keys = {"model": source}
    keys = {key: value for key, value in (keys | changes).items() if value is not None}
    is_needed = keys or (name in live.config.models and name not in own)
    await live.write_table(name, keys if is_needed else None)
    return name


async def _check_new_name(live: LiveConfig, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise RequestError(f"{name[:200]!r} cannot name a profile: use letters, digits and - _ . : /")
    catalog = live.catalog
    on_disk = await asyncio.to_thread(lambda: find_models(search_folders(live.config, live.home)))
    # A table's `model` may be a relative folder, and a profile of that name would take the folder's place.
    in_use = (table.model for each, table in live.config.models.items() if each in catalog.models)
    taken = {*catalog.entries, *on_disk, *in_use}
    if {spelled_as(name, taken), f"{name}:latest"} & taken:
        raise RequestError(f"{name} already names a model or a table of config.toml: choose another name")
