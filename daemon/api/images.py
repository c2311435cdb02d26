"""Decides what becomes of a request's images: the model gets their data, or is told that they are missing."""

import asyncio
import base64
import re

from aiohttp import web
from msgspec.structs import replace

from ...protocol.errors import RequestError
from ...protocol.generation import Chat, Message, Prompt
from ...protocol.vision import MAX_IMAGES, image_error
from ..config.live import LIVE_CONFIG
from ..pool import POOL
from .fetch import Fetcher, NotFetched

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{0,31}):", re.IGNORECASE)  # base64 has no colon
_DATA_HEADER = re.compile(r"\s*data:[^,]{0,255};base64,", re.IGNORECASE)
_OMITTED = "[image omitted: this model reads only text]"
_OMITTED_FROM_REPLY = "[image omitted]"


async def resolve_images(request: web.Request, model: str, prompt: Prompt) -> Prompt:
    """Afterwards any image that is left is base64, and the model can read it."""
    if not isinstance(prompt, Chat) or not any(message.images for message in prompt.messages):
        return prompt
    card = request.app[POOL].card(model)
    if not card.vision:
        return _without_images(prompt, card.no_vision_reason)
    # Chat apps keep the pictures that another model drew, and templates have no place for them.
    messages = [
        _with_placeholders(message, _OMITTED_FROM_REPLY) if message.role == "assistant" else message
        for message in prompt.messages
    ]
    sources = [image.source for message in messages for image in message.images]
    if len(sources) > MAX_IMAGES:
        raise RequestError(f"too many images: the request has {len(sources)}, and the limit is {MAX_IMAGES}")
    data = iter(await _base64(request, sources))
    resolved = (
        replace(message, images=tuple(replace(image, source=next(data)) for image in message.images))
        for message in messages
    )
    return replace(prompt, messages=tuple(resolved))


def _without_images(chat: Chat, reason: str) -> Chat:
    """One in the newest user message is refused. Others become placeholders, so an agent can go on."""
    newest = next((message for message in reversed(chat.messages) if message.role in ("user", "tool")), None)
    if newest and newest.role == "user" and newest.images:
        cause = f"this model reads only text, as {reason}" if reason else "this model reads only text"
        raise image_error(None, f"{cause}. Remove it from the last user message")
    return replace(chat, messages=tuple(_with_placeholders(message, _OMITTED) for message in chat.messages))


def _with_placeholders(message: Message, placeholder: str) -> Message:
    parts = (part if isinstance(part, str) else placeholder for part in message.parts())
    return replace(message, content="\n".join(parts), images=())


async def _base64(request: web.Request, sources: list[str]) -> list[str]:
    """Nothing is fetched unless every address may be."""
    config = request.app[LIVE_CONFIG].config
    fetcher = Fetcher(config.image_hosts, request.client_max_size)
    inline, addresses = {}, {}
    for number, source in enumerate(sources, 1):
        try:
            if (data := _inline(source)) is not None:
                inline[source] = data
            else:
                addresses.setdefault(source, (number, fetcher.allowed(source)))
        except NotFetched as error:
            raise image_error(number, str(error)) from None

    async def fetch(source: str) -> None:
        number, url = addresses[source]
        try:
            file = await fetcher.get(url)
        except NotFetched as error:
            raise image_error(number, str(error)) from None
        inline[source] = (await asyncio.to_thread(base64.b64encode, file)).decode()

    try:
        async with asyncio.TaskGroup() as group:
            for source in addresses:
                group.create_task(fetch(source))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [inline[source] for source in sources]


def _inline(source: str) -> str | None:
    """The base64 that the request itself holds, or None for a web address."""
    if not source:
        raise NotFetched("it has no data. Send it in base64: mlxd keeps no uploaded files")
    if header := _DATA_HEADER.match(source):
        return source[header.end() :]
    match (scheme := _SCHEME.match(source)) and scheme[1].lower():
        case None:
            return source
        case "http" | "https":
            return None
        case "data":
            raise NotFetched("a data: URL must be in base64")
        case other:
            raise NotFetched(f"{other}: addresses are never read. Send the image's data, in base64")
