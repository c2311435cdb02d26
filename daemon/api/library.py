"""Searching for models, and pulling them on Ollama's route, which the page uses too."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path

from aiohttp import web
from pydantic import Field

from ...protocol.errors import Fault, RequestError
from ..catalog.checkpoint import Unusable
from ..catalog.live import LIVE_CONFIG
from ..library.child import Done, DownloadProgress, child_command, read_report
from ..library.names import hub_name, is_offered, split_name
from ..library.stored import find_stored, sweep_partial_files, was_altered
from ..pool import POOL
from .body import Body
from .errors import ollama_error_line
from .ollama.models import OllamaModelRequest
from .owner import require_owner, why_not_owner
from .route import send_stream
from .wire import JSON_LINES, json_line, success

log = logging.getLogger(__name__)

BUSY = web.AppKey("busy_models", set[str])  # the repositories that are being pulled or deleted

_MAX_BUSY = 4


class PullRequest(OllamaModelRequest):
    stream: bool = True
    # Download it even if it cannot fit or load, and check its files even if it is on offer.
    force: bool = False


class SearchRequest(Body):
    words: str = Field(max_length=200, pattern=r"^[^\x00]*\w[^\x00]*$")


async def pull(request: web.Request, body: PullRequest) -> web.StreamResponse:
    """Many apps pull a model before each use, so one that is on offer succeeds at once, for any caller."""
    name = hub_name(body.model)
    offered = is_offered(request.app[LIVE_CONFIG].catalog, name)
    if offered and not await _wants_repair(request, name, body.force):
        return success()
    require_owner(request, f"{name[:200]} is not on offer, and cannot be pulled")
    lines = _pull(request, name, body.force)
    if body.stream:
        return await send_stream(request, JSON_LINES, lines, ollama_error_line)
    async for _ in lines:
        pass
    return success()


async def search(request: web.Request, body: SearchRequest) -> dict[str, object]:
    require_owner(request, "Hugging Face cannot be searched")
    command = child_command("search", words=body.words, budget=request.app[POOL].status().memory_budget)
    with busy(request, f"a search for {body.words!r}"):
        (done,) = [report async for report in run_child(command) if isinstance(report, Done)]
    return {"models": done.found}


async def _wants_repair(request: web.Request, name: str, force: bool) -> bool:
    """Hashing a model takes up to a minute, so it needs the owner, and `force` or a sign of damage."""
    card = next((card for card in request.app[POOL].all_cards() if card.name == name), None)
    if card is None or why_not_owner(request):
        return False

    def needs_check() -> bool:
        stored = find_stored(name)
        is_download = stored is not None and stored.holds(card.folder)
        return is_download and (force or not card.offered or was_altered(Path(card.folder)))

    return await asyncio.to_thread(needs_check)


async def _pull(request: web.Request, name: str, force: bool) -> AsyncGenerator[bytes, None]:
    live, budget = request.app[LIVE_CONFIG], request.app[POOL].status().memory_budget
    names = [name]  # and the variant's, if one is chosen
    command = child_command("pull", name=name, budget=budget, force=force)
    with busy(request, name):
        async with aclosing(run_child(command)) as reports:
            async for report in reports:
                if isinstance(report, DownloadProgress):
                    # Ollama's clients keep a bar for each digest.
                    counts = {"digest": report.name, "total": report.total, "completed": report.completed}
                    yield json_line({"status": f"pulling {report.name}", **counts})
                else:
                    names.append(report.name)
                    for note in report.notes:
                        log.info("%s: %s", name, note)
                        yield json_line({"status": note})
    log.info("pulled %s", name)
    await live.rescan()
    for each in names:
        if each not in {*live.catalog.models, *live.catalog.unusable}:  # `serve MODEL` discovers no others
            with suppress(Unusable):
                await live.offer(each)
    yield json_line({"status": "success"})


async def run_child(command: list[str]) -> AsyncGenerator[DownloadProgress | Done, None]:
    pipes = asyncio.subprocess
    process = await asyncio.create_subprocess_exec(*command, stdin=pipes.DEVNULL, stdout=pipes.PIPE)
    assert process.stdout
    try:
        while isinstance(report := read_report(await process.stdout.readline()), DownloadProgress):
            yield report
        yield report
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()
        await asyncio.to_thread(sweep_partial_files)


@contextmanager
def busy(request: web.Request, name: str) -> Iterator[None]:
    names, name = request.app[BUSY], split_name(name)[0]  # variants share files
    if name in names:
        raise RequestError(f"{name} is already being pulled or deleted", Fault.QUEUE_FULL)
    if len(names) >= _MAX_BUSY:
        raise RequestError(f"{_MAX_BUSY} models are already being pulled or deleted", Fault.QUEUE_FULL)
    names.add(name)
    try:
        yield
    finally:
        names.discard(name)
