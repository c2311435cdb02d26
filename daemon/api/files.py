"""Replaces a conversation's files with what they hold: their text, and the images of scanned pages.

From here on a file is part of its message, so it is escaped, counted and cached like any other text.
"""

import asyncio
import hashlib
import sys
from contextlib import suppress

from aiohttp import web
from msgspec.structs import replace

from ...protocol.child.process import ChildFailed, ChildProcess
from ...protocol.errors import Fault, RequestError
from ...protocol.files import BadFile, is_pdf, start_of
from ...protocol.generation import Chat, Image, Prompt
from ...protocol.lru_cache import LruCache
from ..catalog.live import LIVE_CONFIG
from ..extraction.files import extract
from ..pool import POOL
from .conversation import File
from .fetch import Fetcher
from .images import newest_question

_MAX_EXTRACTED_BYTES = 48_000_000  # of a request's files together: 100 scanned pages take about 35 MB
_ENTRY_BYTES = 500  # what an entry of the cache takes beside its contents

Contents = list[str | Image]

_child = ChildProcess(cpu_seconds=30, max_bytes=300_000_000)
# A client sends a file again with every turn, so its contents are kept, or the cause of its refusal.
# The key is the file's hash, and whether the model reads images.
_extracted: LruCache[tuple[bytes, bool], Contents | str] = LruCache(_MAX_EXTRACTED_BYTES)


async def resolve_files(request: web.Request, model: str, prompt: Prompt) -> Prompt:
    """A file that cannot be read is refused in the newest user message. Elsewhere it becomes a note."""
    if not isinstance(prompt, Chat) or not any(message.images for message in prompt.messages):
        return prompt
    vision, question = request.app[POOL].card(model).vision, newest_question(prompt)
    fetcher = Fetcher(request.app[LIVE_CONFIG].config.image_hosts, request.client_max_size)
    messages, size = [], 0
    for message in prompt.messages:
        parts: Contents = []
        for part in message.parts():
            if not (file := _as_file(part)):
                parts.append(part)
                continue
            try:
                contents = await _contents(await fetcher.data(file.source), vision)
                parts += [f"[File: {file.name}]" if file.name else "[File]", *contents, "[End of file]"]
                size += _size(contents)
            except BadFile as cause:
                what = f"{file.kind} {file.name[:255]!r}" if file.name else file.kind
                if message is question:
                    # Claude Code drops the file only if the error starts with Anthropic's words.
                    raise RequestError(f"Could not process {what}: {cause}.") from None
                parts.append(f"[{what} omitted: {cause}]")
            if size > _MAX_EXTRACTED_BYTES:
                raise RequestError(
                    f"prompt is too long: its files hold over {_MAX_EXTRACTED_BYTES} bytes.",
                    Fault.CONTEXT_OVERFLOW,
                )
        messages.append(message.with_parts(parts))
    return replace(prompt, messages=tuple(messages))


def _as_file(part: str | Image) -> File | None:
    """Ollama's dialect has no part for a file, and some clients of the others send a PDF as an image too."""
    if isinstance(part, File):
        return part
    with suppress(BadFile):
        if isinstance(part, Image) and is_pdf(start_of(part.source)):
            return File(part.source, kind="PDF")
    return None


async def _contents(data: str, vision: bool) -> Contents:
    key = await asyncio.to_thread(lambda: hashlib.sha256(data.encode()).digest()), vision
    if (found := _extracted.get(key)) is None:
        try:
            found = await _child.run_async(extract, data, vision)
        except BadFile as error:
            found = str(error)
        except ChildFailed as error:
            found = f"reading it {error}. Send fewer pages"
        _extracted.put(key, found, _ENTRY_BYTES + (0 if isinstance(found, str) else _size(found)))
    if isinstance(found, str):
        raise BadFile(found)
    return found


def _size(contents: Contents) -> int:
    return sum(sys.getsizeof(part if isinstance(part, str) else part.source) for part in contents)
