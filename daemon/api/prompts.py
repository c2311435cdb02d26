"""The last checks of a prompt before it goes to a worker, whatever its dialect."""

import msgspec
from aiohttp import web

from ...protocol.errors import Fault, RequestError
from ...protocol.generation import Chat, Prompt
from .body import count_values
from .files import resolve_files
from .images import resolve_images

# About two million tokens. A worker makes several copies of a text, at up to four bytes a character.
MAX_PROMPT_BYTES = 8_000_000
MAX_RENDERED_VALUES = 250_000  # a chat template visits each of them in Python, and each takes a token or more


async def admit_prompts(request: web.Request, model: str, prompts: list[Prompt]) -> list[Prompt]:
    prompts = [await resolve_files(request, model, prompt) for prompt in prompts]
    chats = [prompt for prompt in prompts if isinstance(prompt, Chat)]
    messages = [each for chat in chats for each in chat.messages]
    size = len(msgspec.msgpack.encode(prompts)) - sum(
        len(image.source) for each in messages for image in each.images
    )
    if size > MAX_PROMPT_BYTES:
        raise RequestError(
            f"prompt is too long: {size} bytes > {MAX_PROMPT_BYTES} maximum, images aside.",
            Fault.CONTEXT_OVERFLOW,
        )
    # Arguments arrive as strings, which the limits of the body do not look into, and the worker parses them.
    texts = [call.arguments for each in messages for call in each.tool_calls]
    texts += [
        msgspec.json.encode((chat.tools, chat.listed_tools, chat.template_kwargs)).decode() for chat in chats
    ]
    count_values("the JSON of the tools, calls and template arguments", texts, MAX_RENDERED_VALUES)
    return [await resolve_images(request, model, prompt) for prompt in prompts]
