"""Lets the owner watch rendered prompts and raw replies. They pass through memory only."""

import asyncio
from contextlib import suppress

from aiohttp import web

from ..pool import POOL
from ..pool.requests.watched import Trace
from .owner import require_owner_key
from .wire import JSON_LINES, json_line

_PING_SECONDS = 5
_MAX_BACKLOG_BYTES = 32_000_000  # past this a watcher is dropped, so that it never holds up a reply


async def watch(request: web.Request) -> web.StreamResponse:
    require_owner_key(request, "requests cannot be watched")
    backlog, arrived, watchers = bytearray(), asyncio.Event(), request.app[POOL].watchers

    def note(trace: Trace) -> None:
        if len(backlog) <= _MAX_BACKLOG_BYTES:
            backlog.extend(json_line(trace))
        arrived.set()

    response = web.StreamResponse(headers={"Content-Type": JSON_LINES, "Cache-Control": "no-store"})
    watchers.append(note)
    try:
        with suppress(ConnectionError):
            await response.prepare(request)
            while len(backlog) <= _MAX_BACKLOG_BYTES:
                lines = bytes(backlog)
                backlog.clear()
                arrived.clear()
                await response.write(lines or b"\n")
                with suppress(TimeoutError):
                    await asyncio.wait_for(arrived.wait(), _PING_SECONDS)
    finally:
        watchers.remove(note)
    return response
