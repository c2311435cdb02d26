"""Reranking, as Cohere's clients and those of Text Embeddings Inference (TEI) ask for it."""

import math
from typing import Annotated, Any, ClassVar

from aiohttp import web
from pydantic import AliasChoices, Field

from ...protocol.commands import Rerank
from ...protocol.errors import RequestError
from ...protocol.events import Ranked
from .body import Body, Items
from .embeddings import RetrievalFields
from .fields import MAX_INPUTS, TokenLimit
from .route import REQUEST_ID, ask


class RankedDocument(Body):
    text: str


class RerankRequest(RetrievalFields):
    kind: ClassVar = "rerank"
    unsupported: ClassVar = RetrievalFields.unsupported | {"rank_fields": (["text"],)}

    query: str
    documents: Items[str | RankedDocument] | None = Field(default=None, min_length=1, max_length=MAX_INPUTS)
    texts: Annotated[Items[str], Field(min_length=1, max_length=MAX_INPUTS)] | None = Field(
        default=None, description="TEI's name for `documents`. The reply is then TEI's too"
    )
    top_n: int = Field(default=0, ge=0, validation_alias=AliasChoices("top_n", "top_k"), description="0: all")
    return_documents: bool = Field(
        default=False, validation_alias=AliasChoices("return_documents", "return_text")
    )
    max_tokens_per_doc: TokenLimit | None = Field(default=None, description="Read only a document's start")
    raw_scores: bool = Field(default=False, description="Give logits, and not their sigmoids")
    instruction: str | None = Field(default=None, description="Replaces the checkpoint's default prompt")


async def rerank(request: web.Request, body: RerankRequest) -> object:
    if (body.documents is None) == (body.texts is None):
        raise RequestError("give either `documents` or `texts`")
    texts = body.texts or [each if isinstance(each, str) else each.text for each in body.documents or ()]
    query = Rerank(0, body.query, texts, body.truncate, body.max_tokens_per_doc, body.instruction)
    answer = await ask(request, body.model, query, Ranked)
    scores = answer.logits if body.raw_scores else [(1 + math.tanh(logit / 2)) / 2 for logit in answer.logits]
    # By logit, since the scores of very good documents all round to 1.
    best_first = sorted(range(len(texts)), key=lambda index: -answer.logits[index])[: body.top_n or None]
    score_key, text_key = ("score", "text") if body.texts else ("relevance_score", "document")
    results: list[dict[str, Any]] = [{"index": index, score_key: scores[index]} for index in best_first]
    if body.return_documents:
        is_bare = body.texts or _is_infinity_client(request)
        for result, index in zip(results, best_first, strict=True):
            result[text_key] = texts[index] if is_bare else {"text": texts[index]}
    reply = {
        "id": f"rerank_{request[REQUEST_ID]}",
        "model": body.model,
        "results": results,
        "usage": {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens},
        "meta": {"tokens": {"input_tokens": answer.prompt_tokens}},
    }
    return results if body.texts else reply


def _is_infinity_client(request: web.Request) -> bool:
    """LiteLLM's `infinity/` wants a document as a bare string, and its `hosted_vllm/` as an object.

    Their requests differ only in the key that each makes up when it was given none.
    """
    headers = request.headers
    return (
        headers.get("User-Agent", "").startswith("litellm/") and headers.get("Authorization") == "Bearer None"
    )
