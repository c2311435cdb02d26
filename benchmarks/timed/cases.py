"""The work that is timed. Each case is an endless series of requests."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
from PIL import Image as Bitmap

from mlxd.protocol.generation import Image, Message, Tool, ToolCall
from support.vision import encoded

from .dialects import Ask, Json
from .models import ARGUMENT_TOKENS, corpus


def text(size: int) -> str:
    """It never ends in a newline, after which the model would call a tool."""
    start = random.randrange(len(corpus()) - size)
    return corpus()[start : start + size] + "?"


def question(size: int = 200, *images: Image) -> list[Message]:
    return [Message("user", text(size), images=images)]


def form(properties: int) -> Json:
    """The model fills the first property with words until its tokens run out."""
    fields: Json = {"text": {"type": "string"}}
    while len(fields) < properties:
        kinds = [
            {"type": "string", "description": text(80)},
            {"type": "integer", "minimum": 0, "maximum": random.randrange(10, 10_000)},
            {"enum": [f"choice_{random.randrange(10**6)}" for _ in range(6)]},
            {"type": "array", "items": {"type": "object", "properties": {"path": {"type": "string"}}}},
        ]
        fields[f"field_{random.randrange(10**6)}"] = random.choice(kinds)
    return {"type": "object", "properties": fields, "required": ["text"], "additionalProperties": False}


def toolbox(size: int, strict: bool = False) -> list[Tool]:
    return [Tool(f"tool_{number}", text(400), form(8), strict) for number in range(size)]


def sample_image(width: int, height: int) -> Image:
    """Flat areas with specks, which compress about as a screenshot does."""
    chance = np.random.default_rng(random.getrandbits(32))
    pixels = chance.integers(0, 256, (height // 8, width // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    pixels[chance.random((height, width)) < 0.02] = 0
    return Image(encoded(Bitmap.fromarray(pixels), compress_level=1))


def tool_turn(size: int, result: str, *images: Image) -> list[Message]:
    call = ToolCall(f"call_{random.getrandbits(48):x}", "tool_0", json.dumps({"text": text(size)}))
    return [
        Message("assistant", text(size), tool_calls=(call,)),
        Message("tool", result, tool_call_id=call.id, images=images),
    ]


def plain(size: int = 200, tokens: int = 128, **settings: int) -> Iterator[Ask]:
    return (Ask(question(size), tokens=tokens, **settings) for _ in count())


def history(turns: int) -> Iterator[Ask]:
    tools, messages = toolbox(20), [Message("system", text(10_000)), *question()]
    messages += [message for _ in range(turns) for message in tool_turn(100, text(1200))]
    while True:
        messages = messages + tool_turn(100, text(200))
        yield Ask(messages, tools=tools)


def calls(size: int) -> Iterator[Ask]:
    tools = toolbox(size)
    return (Ask(question(), tools=tools, calls=True, tokens=2 * ARGUMENT_TOKENS) for _ in count())


def strict_tools(size: int) -> Iterator[Ask]:
    tools = toolbox(size, strict=True)
    return (Ask(question(), tools=tools, tokens=64) for _ in count())


def schemas(properties: int, fresh: bool) -> Iterator[Ask]:
    schema = form(properties)
    return (Ask(question(), schema=form(properties) if fresh else schema, tokens=64) for _ in count())


def checked_schema() -> Iterator[Ask]:
    """No grammar can say `uniqueItems`, so the finished value is validated."""
    items = [{"const": text(20)}, {"type": "boolean"}]
    schema = {"type": "array", "prefixItems": items, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    return (Ask(question(), schema=schema, tokens=256) for _ in count())


def one_picture(width: int, height: int) -> Iterator[Ask]:
    return (Ask(question(50, sample_image(width, height)), "vision") for _ in count())


def screenshots(turns: int) -> Iterator[Ask]:
    messages = question() + [
        message for _ in range(turns) for message in tool_turn(0, "", sample_image(1280, 800))
    ]
    while True:
        messages = messages + tool_turn(0, text(10))
        yield Ask(messages, "vision")


def texts(model: str, size: int) -> Iterator[Ask]:
    return (Ask(model=model, texts=[text(random.randint(20, 80)) for _ in range(size)]) for _ in count())


@dataclass(frozen=True)
class Case:
    title: str
    asks: Callable[[], Iterator[Ask]]
    large: bool = False  # it is also run beside another stream


CASES = {
    "text": Case("A short question, 128 tokens", plain),
    "document": Case("A new 100 kB prompt", partial(plain, 100_000, 16), True),
    "history": Case("An agent's next turn after 500 messages", partial(history, 250), True),
    "tools-5": Case("5 tools, a call of 500 tokens", partial(calls, 5)),
    "tools-128": Case("128 tools, a call of 500 tokens", partial(calls, 128), True),
    "strict-128": Case("128 strict tools, again", partial(strict_tools, 128), True),
    "schema-5-new": Case("A new schema of 5 properties", partial(schemas, 5, True)),
    "schema-5": Case("A schema of 5 properties, again", partial(schemas, 5, False)),
    "schema-500-new": Case("A new schema of 500 properties", partial(schemas, 500, True), True),
    "schema-500": Case("A schema of 500 properties, again", partial(schemas, 500, False), True),
    "schema-checked": Case("A short answer that is validated afterwards", checked_schema),
    "n-32": Case("32 choices of 64 tokens", partial(plain, tokens=64, n=32), True),
    "logprobs": Case(
        "20 log probabilities for each of 256 tokens", partial(plain, tokens=256, logprobs=20), True
    ),
    "logprobs-32": Case("The same for 32 choices of 128 tokens", partial(plain, n=32, logprobs=20), True),
    "image-small": Case("A new 256x256 image", partial(one_picture, 256, 256)),
    "image-large": Case("A new 3840x2160 image", partial(one_picture, 3840, 2160), True),
    "screenshots": Case("An agent's next turn after 40 screenshots", partial(screenshots, 40), True),
    "embed-1": Case("Embed 1 text", partial(texts, "embed", 1)),
    "embed-512": Case("Embed 512 texts in 1,024 dimensions", partial(texts, "embed", 512), True),
    "rerank-1": Case("Rerank 1 text", partial(texts, "rerank", 1)),
    "rerank-512": Case("Rerank 512 texts", partial(texts, "rerank", 512), True),
}
