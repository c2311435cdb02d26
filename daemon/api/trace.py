"""Lets the owner watch rendered prompts and raw replies. They pass through memory only."""

import asyncio
import hmac
from contextlib import suppress

from aiohttp import web

from ...protocol.errors import Fault, RequestError
from ..config.live import LIVE_CONFIG
from ..pool import POOL
from ..pool.watched import Trace
from .owner import why_not_local
from .wire import JSON_LINES, json_line

_PING_SECONDS = 5
_MAX_BACKLOG_BYTES = 32_000_000  # past this a watcher is dropped, so that it never holds up a reply


async def watch(request: web.Request) -> web.StreamResponse:
    if reason := why_not_local(request) or _why_not_owner(request):
        raise RequestError(f"requests cannot be watched: {reason}", Fault.FORBIDDEN)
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


def _why_not_owner(request: web.Request) -> str | None:
    """Other users of this machine can call too, but only the owner can read the home folder."""
    with suppress(OSError):
        secret = request.app[LIVE_CONFIG].home.watch_key.read_bytes()
        if secret and hmac.compare_digest(
            request.headers.get("X-Watch-Key", "").encode(errors="replace"), secret
        ):
            return None
    return "only the user who runs the server may, with `mlxd logs --requests`"
