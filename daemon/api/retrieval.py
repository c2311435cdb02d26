"""Embeddings, as OpenAI's and Ollama's clients ask for them, and Cohere-style reranking."""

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

from ...protocol.commands import Embed, Rerank
from ...protocol.errors import RequestError
from ...protocol.events import Embedded, Ranked
from ..pool import POOL
from .body import Body, Items
from .fields import MAX_INPUTS, ModelName, TokenLimit, Tokens
from .ollama.request import KeepAlive, offered_name
from .wire import encode, json_response, new_id

Texts = Annotated[Items[str], Field(max_length=MAX_INPUTS)]


class RetrievalFields(Body):
    unsupported: ClassVar = {"truncate_prompt_tokens": (), "max_tokens_per_doc": ()}

    model: ModelName
    truncate: bool = Field(
        default=False, description="Cut input that is over the model's length, instead of refusing it"
    )


class EmbeddingsRequest(RetrievalFields):
    input: str | Texts | Tokens | Annotated[Items[Tokens], Field(max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: TokenLimit | None = None


class OllamaEmbedRequest(RetrievalFields):
    input: str | Texts = []
    dimensions: TokenLimit | None = None
    keep_alive: KeepAlive | None = None


class OllamaEmbeddingRequest(RetrievalFields):
    prompt: str = ""
    keep_alive: KeepAlive | None = None


class RankedDocument(Body):
    text: str


class RerankRequest(RetrievalFields):
    query: str
    documents: Items[str | RankedDocument] = Field(min_length=1, max_length=MAX_INPUTS)
    top_n: int = Field(default=0, ge=0, description="0: all")
    return_documents: bool = False


async def embeddings(request: web.Request, body: EmbeddingsRequest) -> web.Response:
    given: Any = body.input
    if not given:
        raise RequestError("input: there is nothing to embed")
    inputs = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    answer = await _embed(request, body.model, inputs, body.truncate, body.dimensions)
    vectors = await _encode(answer, _base64 if body.encoding_format == "base64" else _floats)
    data = [
        {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens}
    return json_response({"object": "list", "model": body.model, "data": data, "usage": usage})


async def ollama_embed(request: web.Request, body: OllamaEmbedRequest) -> web.Response:
    started, pool = time.monotonic_ns(), request.app[POOL]
    model = offered_name(pool, body.model)
    if not body.input:
        await pool.load(model, keep_alive=body.keep_alive)
        return json_response({"model": body.model, "embeddings": []})
    inputs: Any = [body.input] if isinstance(body.input, str) else body.input
    answer = await _embed(request, model, inputs, body.truncate, body.dimensions, body.keep_alive)
    reply = {"model": body.model, "embeddings": await _encode(answer, _unit_length)}
    counts = {"prompt_eval_count": answer.prompt_tokens, "total_duration": time.monotonic_ns() - started}
    return json_response(reply | counts)


async def ollama_embedding(request: web.Request, body: OllamaEmbeddingRequest) -> web.Response:
    pool = request.app[POOL]
    model = offered_name(pool, body.model)
    if not body.prompt:
        await pool.load(model, keep_alive=body.keep_alive)
        return json_response({"embedding": []})
    answer = await _embed(request, model, [body.prompt], body.truncate, None, body.keep_alive)
    return json_response({"embedding": _floats(answer.vectors[0])})


async def rerank(request: web.Request, body: RerankRequest) -> web.Response:
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    answer = await request.app[POOL].ask(body.model, lambda id: Rerank(id, body.query, texts, body.truncate))
    assert isinstance(answer, Ranked)
    best_first = sorted(enumerate(answer.scores), key=lambda scored: -scored[1])
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in best_first[: body.top_n or None]
    ]
    usage = {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens}
    return json_response({"id": new_id("rerank"), "model": body.model, "results": results, "usage": usage})


async def _embed(
    request: web.Request,
    model: str,
    inputs: list[str | list[int]],
    truncate: bool,
    dimensions: int | None,
    keep_alive: float | None = None,
) -> Embedded:
    pool = request.app[POOL]
    answer = await pool.ask(model, lambda id: Embed(id, inputs, truncate, dimensions), keep_alive=keep_alive)
    assert isinstance(answer, Embedded)
    return answer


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
