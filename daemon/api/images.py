"""Decides what becomes of a request's images: the model gets their data, or is told that they are missing."""

import asyncio
import math
import re
from collections import defaultdict
from itertools import repeat

from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from ...protocol.errors import RequestError
from ...protocol.generation import Chat, Image, Message, Prompt
from ...protocol.vision import MAX_IMAGES, TEXT_ONLY, image_error, image_note
from ..catalog.live import LIVE_CONFIG
from ..pool import POOL
from .fetch import Fetcher, NotFetched

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{0,31}):", re.IGNORECASE)  # base64 has no colon
_DATA_HEADER = re.compile(r"\s*data:[^,]{0,255};base64,", re.IGNORECASE)
_OMITTED_FROM_REPLY = "[image omitted]"
# Each image that becomes a note voids the cached prefix after it, so many of the oldest go together.
_DROPPED_AT_ONCE = MAX_IMAGES // 2


async def resolve_images(request: web.Request, model: str, prompt: Prompt) -> Prompt:
    """Afterwards any image that is left is base64, and the model can read it.

    One that cannot be had is refused in the newest user message. Elsewhere a note takes its place: the
    client will send it with every later turn, and a refusal would end the conversation for good.
    """
    if not isinstance(prompt, Chat) or not any(message.images for message in prompt.messages):
        return prompt
    question, card = newest_question(prompt), request.app[POOL].card(model)
    if not card.vision:
        if question and question.images:
            cause = f"{TEXT_ONLY}, as {card.no_vision_reason}" if card.no_vision_reason else TEXT_ONLY
            raise image_error(None, f"{cause}. Remove it from the last user message")
        return prompt.with_images(repeat(image_note(TEXT_ONLY)))
    # Chat apps keep the images that another model drew, and templates have no place for them.
    messages = tuple(
        message.with_images(repeat(_OMITTED_FROM_REPLY)) if message.role == "assistant" else message
        for message in prompt.messages
    )
    images = [replace(image, optional=each is not question) for each in messages for image in each.images]
    newest = len(question.images) if question else 0
    if newest > MAX_IMAGES:
        raise RequestError(f"too many images: the message has {newest}, and the limit is {MAX_IMAGES}")
    batches = math.ceil(max(0, len(images) - MAX_IMAGES) / _DROPPED_AT_ONCE)
    dropped = min(batches * _DROPPED_AT_ONCE, len(images) - newest)
    notes = [image_note("the conversation has too many newer ones")] * dropped
    return replace(prompt, messages=messages).with_images(
        [*notes, *await _with_data(request, images[dropped:])]
    )


def newest_question(chat: Chat) -> Message | None:
    """The last user message, unless a tool's result shows that the model has already acted on it."""
    newest = next((each for each in reversed(chat.messages) if each.role in ("user", "tool")), None)
    return newest if newest and newest.role == "user" else None


async def _with_data(request: web.Request, images: list[Image]) -> list[str | Image]:
    """Each image in base64, or the note for it. Nothing is fetched for a request with a forbidden address."""
    fetcher = Fetcher(request.app[LIVE_CONFIG].config.image_hosts, request.client_max_size)
    resolved: list[str | Image] = list(images)
    places: defaultdict[URL, list[int]] = defaultdict(list)

    def give_up(at: int, error: NotFetched) -> None:
        if not images[at].optional:
            raise image_error(at + 1, str(error)) from None
        resolved[at] = image_note(str(error))

    async def fetch(url: URL) -> None:
        try:
            data = await fetcher.get(url)
        except NotFetched as error:
            for at in places[url]:
                give_up(at, error)
        else:
            for at in places[url]:
                resolved[at] = replace(images[at], source=data)

    for at, image in enumerate(images):
        try:
            if (data := inline_data(image.source)) is None:
                places[fetcher.allowed(image.source)].append(at)
            else:
                resolved[at] = replace(image, source=data)
        except NotFetched as error:
            give_up(at, error)
    try:
        async with asyncio.TaskGroup() as group:
            for url in places:
                group.create_task(fetch(url))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return resolved


def inline_data(source: str) -> str | None:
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
            raise NotFetched(f"{other}: addresses are never read. Send its data, in base64")
