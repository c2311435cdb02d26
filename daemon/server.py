"""The server from its start to its exit."""

import asyncio
import errno
import gc
import logging
import math

from aiohttp import web

from ..protocol.heap import limit_thread_heaps
from .app import build_app
from .catalog.live import LiveConfig
from .config.schema import Config
from .home import StartError, under_launchd
from .lifetime import Lifetime, on_stop_signal
from .pool import Pool

log = logging.getLogger(__name__)

_BACKLOG = 1024
_FAREWELL_SECONDS = 1  # for a client to take the error that ends its stream
_LONGEST_SERVICE_DRAIN_SECONDS = 28  # leaves workers time to stop within the job's ExitTimeOut
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


async def run_server(live: LiveConfig, lifetime: Lifetime) -> None:
    on_stop_signal(lifetime.stopping.set)
    pool = Pool(live, lifetime.on_outdated)
    runner = web.AppRunner(
        build_app(live, pool),
        handler_cancellation=True,  # so a client that goes away frees its slot at once
        access_log=None,
        shutdown_timeout=_FAREWELL_SECONDS,
    )
    await runner.setup()
    tasks: list[asyncio.Task[None]] = []
    try:
        url = await _listen(runner, live.config.host, live.config.port)
        lifetime.announce(url)
        limit_thread_heaps()
        gc.freeze()  # what was imported stays, and collections during a stream need not walk it
        tasks += map(asyncio.create_task, (live.watch(), _preload(live, lifetime, pool, url)))
        await lifetime.stopping.wait()
        log.info("stopping")
        draining = asyncio.create_task(pool.drain(drain_seconds(live.config)))
        on_stop_signal(draining.cancel)  # a second signal cuts the wait for running requests short
        await asyncio.wait([draining])
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(pool.close(), runner.cleanup())


def drain_seconds(config: Config) -> float:
    """Past its limit launchd kills everything, which would cut replies with no error and lose the cache."""
    return min(config.drain_timeout, _LONGEST_SERVICE_DRAIN_SECONDS if under_launchd() else math.inf)


async def _listen(runner: web.AppRunner, host: str, port: int) -> str:
    try:
        await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} on {host} is already in use, perhaps by another mlxd. Try --port."
            raise StartError(message) from None
        raise StartError(f"cannot listen on {host}, port {port}: {error.strerror or error}") from None
    except UnicodeError:
        raise StartError(f"cannot listen on {host!r}: it is not a host name") from None
    host = _WILDCARDS.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"


async def _preload(live: LiveConfig, lifetime: Lifetime, pool: Pool, url: str) -> None:
    names = list(live.command_line.models)
    failures = await pool.preload(names)
    if lifetime.stopping.is_set():
        return
    if failures and len(names) == 1:
        lifetime.give_up(failures[0].message)
        return
    pool.started.set()
    count = len(live.catalog.models)
    log.info("serving %d model%s at %s", count, "" if count == 1 else "s", url)
    if not count:
        log.warning("no models were found: get one with `mlxd pull NAME`, or set model_folders")
