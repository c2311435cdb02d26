"""A multipart form on its way in. Its file goes to disk piece by piece, where a worker can read it."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from tempfile import NamedTemporaryFile
from typing import IO, get_origin

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from ...protocol.cache_folder import keep_free
from ...protocol.errors import Fault, RequestError
from ..catalog.live import LIVE_CONFIG
from ..config.schema import Config
from .body import B, validate

_CHUNK_BYTES = 1 << 20
_MAX_FIELDS, _MAX_FIELD_BYTES = 200, 16_000


@asynccontextmanager
async def read_upload(request: web.Request, model: type[B]) -> AsyncIterator[B]:
    """The form, checked against `model`. `file` is the path of a copy that lasts as long as the block."""
    live = request.app[LIVE_CONFIG]
    if request.content_type != "multipart/form-data":
        raise RequestError("the request must be multipart/form-data, with the recording as `file`")
    _check_size("the upload", request.content_length or 0, live.config.max_upload)
    live.home.uploads.mkdir(exist_ok=True)
    with NamedTemporaryFile(dir=live.home.uploads) as file:
        try:
            fields = await _read_form(request, file, live.config)
        except (ValueError, RuntimeError, ConnectionError, HttpProcessingError, web.RequestPayloadError):
            raise RequestError("the form is cut off or wrongly encoded") from None
        except OSError as error:
            raise RequestError(f"the upload cannot be stored: {error.strerror}", Fault.UNAVAILABLE) from None
        if not file.tell():
            raise RequestError("file: it is missing or empty")
        lists = [name for name, field in model.model_fields.items() if get_origin(field.annotation) is list]
        given = {name: values if name in lists else values[-1] for name, values in fields.items()}
        yield validate(given | {"file": file.name}, model)


async def _read_form(request: web.Request, file: IO[bytes], config: Config) -> dict[str, list[str]]:
    fields: dict[str, list[str]] = {}
    parts = await request.multipart()
    for _ in range(_MAX_FIELDS):
        if not isinstance(part := await parts.next(), BodyPartReader):
            await asyncio.to_thread(file.flush)
            return fields
        name, value = part.name or "", b""
        if name == "file" and file.tell():
            raise RequestError("file: send one at a time")
        while not part.at_eof():
            chunk = await part.read_chunk(_CHUNK_BYTES)
            if name == "file":
                await asyncio.to_thread(_store, chunk, file, config)
            else:
                _check_size(name[:100], len(value := value + chunk), _MAX_FIELD_BYTES)
        if value:  # forms send an empty value for what was left open
            fields.setdefault(name.removesuffix("[]"), []).append(value.decode())
    raise RequestError(f"the form has {_MAX_FIELDS} fields or more", Fault.TOO_LARGE)


def _store(chunk: bytes, file: IO[bytes], config: Config) -> None:
    """Large uploads leave the system room on the disk. Small ones pass, so that dictation still works."""
    size, disk = file.tell() + len(chunk), shutil.disk_usage(file.name)
    _check_size("the upload", size, config.max_upload)
    if size > config.max_body and disk.free < keep_free(disk.total):
        raise RequestError("the upload cannot be stored: the disk is nearly full", Fault.UNAVAILABLE)
    file.write(chunk)


def _check_size(subject: str, size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"{subject} is over the limit of {limit} bytes", Fault.TOO_LARGE)
