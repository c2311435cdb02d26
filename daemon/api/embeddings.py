"""Embeddings, as OpenAI's and Ollama's clients ask for them."""

import asyncio
import math
import time
from array import array
from base64 import b64encode
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from aiohttp import web
from msgspec import Raw
from pydantic import Field

from ...protocol.commands import Embed
from ...protocol.errors import RequestError
from ...protocol.events import Embedded
from ..pool import POOL
from .body import Items
from .fields import MAX_INPUTS, ModelFields, TokenLimit, Tokens
from .ollama.request import KeepAlive
from .route import ask
from .wire import encode

Texts = Annotated[Items[str], Field(max_length=MAX_INPUTS)]


class RetrievalFields(ModelFields):
    unsupported: ClassVar = {"truncate_prompt_tokens": (), "truncation_direction": ("Right", "right")}

    truncate: bool | None = Field(
        default=None, description="A long text is read in windows. true cuts it, and false refuses it"
    )


class EmbedFields(RetrievalFields):
    kind: ClassVar = "embed"

    dimensions: TokenLimit | None = None

    async def embed(
        self, request: web.Request, inputs: list[Any], keep_alive: float | None = None
    ) -> Embedded:
        query = Embed(0, inputs, self.truncate, self.dimensions)
        return await ask(request, self.model, query, Embedded, keep_alive)


class EmbeddingsRequest(EmbedFields):
    input: str | Texts | Tokens | Annotated[Items[Tokens], Field(max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"


class OllamaEmbedFields(EmbedFields):
    truncate: bool | None = Field(default=True, description="false: refuse a text over the model's length")
    keep_alive: KeepAlive | None = None


class OllamaEmbedRequest(OllamaEmbedFields):
    input: str | Texts = []


class OllamaEmbeddingRequest(OllamaEmbedFields):
    prompt: str = ""


async def embeddings(request: web.Request, body: EmbeddingsRequest) -> dict[str, Any]:
    given: Any = body.input
    if not given:
        raise RequestError("input: there is nothing to embed")
    inputs = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    answer = await body.embed(request, inputs)
    vectors = await _encode(answer, _base64 if body.encoding_format == "base64" else _floats)
    data = [
        {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens}
    return {"object": "list", "model": body.model, "data": data, "usage": usage}


async def ollama_embed(request: web.Request, body: OllamaEmbedRequest) -> dict[str, Any]:
    started = time.monotonic_ns()
    if not body.input:
        await request.app[POOL].load(body.model, keep_alive=body.keep_alive)
        return {"model": body.model, "embeddings": []}
    inputs = [body.input] if isinstance(body.input, str) else body.input
    answer = await body.embed(request, inputs, body.keep_alive)
    reply = {"model": body.model, "embeddings": await _encode(answer, _unit_length)}
    counts = {"prompt_eval_count": answer.prompt_tokens, "total_duration": time.monotonic_ns() - started}
    return reply | counts


async def ollama_embedding(request: web.Request, body: OllamaEmbeddingRequest) -> dict[str, Any]:
    if not body.prompt:
        await request.app[POOL].load(body.model, keep_alive=body.keep_alive)
        return {"embedding": []}
    answer = await body.embed(request, [body.prompt], body.keep_alive)
    return {"embedding": _floats(answer.vectors[0])}


async def _encode(answer: Embedded, convert: Callable[[bytes], Any]) -> list[Raw]:
    """A vector at a time and off the loop: a full batch is millions of floats."""
    return await asyncio.to_thread(lambda: [Raw(encode(convert(vector))) for vector in answer.vectors])


def _base64(vector: bytes) -> str:
    return b64encode(vector).decode()


def _floats(vector: bytes) -> list[float]:
    return array("f", vector).tolist()


def _unit_length(vector: bytes) -> list[float]:
    values = _floats(vector)
    length = math.hypot(*values) or 1.0
    return [value / length for value in values]
