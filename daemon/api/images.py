"""Decides what becomes of a request's images: the model gets their data, or is told that they are missing."""

import asyncio
import math
from itertools import repeat

from aiohttp import web
from msgspec.structs import replace

from ...protocol.errors import RequestError
from ...protocol.files import BadFile
from ...protocol.generation import Chat, Image, Message, Prompt
from ...protocol.vision import MAX_IMAGES, TEXT_ONLY, image_error, image_note
from ..catalog.live import LIVE_CONFIG
from ..pool import POOL
from .fetch import Fetcher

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
    """Each image with its data, or the note for it. The first refusal ends every fetch."""
    fetcher = Fetcher(request.app[LIVE_CONFIG].config.image_hosts, request.client_max_size)

    async def resolve(number: int, image: Image) -> str | Image:
        try:
            return replace(image, source=await fetcher.data(image.source))
        except BadFile as cause:
            if image.optional:
                return image_note(str(cause))
            raise image_error(number, str(cause)) from None

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(resolve(number, image)) for number, image in enumerate(images, 1)]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
