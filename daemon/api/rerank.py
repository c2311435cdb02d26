"""Reranking, as Cohere's clients and those of Text Embeddings Inference (TEI) ask for it."""

import math
from typing import Annotated, ClassVar, Self

from aiohttp import web
from pydantic import AliasChoices, Field, model_validator

from ...protocol.commands import Rerank
from ...protocol.events import Ranked
from .body import Body, Items
from .embeddings import RetrievalFields
from .fields import MAX_INPUTS, TokenLimit
from .queries import ask
from .wire import json_response


class RankedDocument(Body):
    text: str


class RerankRequest(RetrievalFields):
    kind: ClassVar = "rerank"
    unsupported: ClassVar = RetrievalFields.unsupported | {"rank_fields": (["text"],)}

    query: str
    documents: Annotated[Items[str | RankedDocument], Field(min_length=1, max_length=MAX_INPUTS)] | None = (
        None
    )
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

    @model_validator(mode="after")
    def _has_one_list(self) -> Self:
        if (self.documents is None) == (self.texts is None):
            raise ValueError("give either `documents` or `texts`")
        return self


async def rerank(request: web.Request, body: RerankRequest) -> web.Response:
    texts = body.texts or [each if isinstance(each, str) else each.text for each in body.documents or ()]
    answer, headers = await ask(
        request,
        body.model,
        Rerank(0, body.query, texts, body.truncate, body.max_tokens_per_doc, body.instruction),
        Ranked,
    )
    scores = answer.logits if body.raw_scores else [(1 + math.tanh(logit / 2)) / 2 for logit in answer.logits]
    # By logit, since the scores of very good documents all round to 1.
    best_first = sorted(range(len(texts)), key=lambda index: -answer.logits[index])[: body.top_n or None]
    if body.texts:
        ranks = [
            {"index": index, "score": scores[index]}
            | ({"text": texts[index]} if body.return_documents else {})
            for index in best_first
        ]
        return json_response(ranks, headers=headers)
    bare = _is_infinity_client(request)
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": texts[index] if bare else {"text": texts[index]}} if body.return_documents else {})
        for index in best_first
    ]
    usage = {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens}
    reply = {
        "id": f"rerank_{headers['X-Request-Id']}",
        "model": body.model,
        "results": results,
        "usage": usage,
        "meta": {"tokens": {"input_tokens": answer.prompt_tokens}},
    }
    return json_response(reply, headers=headers)


def _is_infinity_client(request: web.Request) -> bool:
    """LiteLLM's `infinity/` wants a document as a bare string, and its `hosted_vllm/` as an object.

    Their requests differ only in the key that each makes up when it was given none.
    """
    headers = request.headers
    return (
        headers.get("User-Agent", "").startswith("litellm/") and headers.get("Authorization") == "Bearer None"
    )
