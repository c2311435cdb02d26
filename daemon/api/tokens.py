"""`/tokenize` and `/detokenize`, which take vLLM's fields and llama.cpp's."""

import asyncio
from typing import Annotated, ClassVar

from aiohttp import web
from msgspec import Raw
from pydantic import AliasChoices, Field

from ...protocol.commands import Detokenize, Tokenize
from ...protocol.errors import RequestError
from ...protocol.events import Detokenized, Tokenized
from ...protocol.generation import Prompt, RawText, Thinking
from ..pool import POOL
from .body import Items
from .content import READABLE_HISTORY
from .fields import MAX_MESSAGES, ModelFields, TokenId
from .openai.chat_request import ChatMessage, ChatPrompt
from .prompts import admit_prompts
from .route import ask
from .wire import encode

MAX_IDS = 1 << 20  # the longest context of a model that a Mac can run
_IDS_AT_ONCE = 1 << 15  # encoding them holds the GIL


class TokenizeRequest(ModelFields, ChatPrompt):
    unsupported: ClassVar = {"parse_special": (True,), "return_token_strs": (False,), "with_pieces": (False,)}

    prompt: str | None = Field(default=None, validation_alias=AliasChoices("prompt", "content"))
    messages: Annotated[Items[ChatMessage], Field(max_length=MAX_MESSAGES), READABLE_HISTORY] = []
    add_special_tokens: bool = Field(
        default=True, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )


class DetokenizeRequest(ModelFields):
    tokens: Items[TokenId] = Field(max_length=MAX_IDS)


async def tokenize(request: web.Request, body: TokenizeRequest) -> dict[str, object]:
    if (body.prompt is None) == (not body.messages):
        raise RequestError("give either `prompt` or `messages`")
    prompt = body.chat() if body.prompt is None else RawText(body.prompt, body.add_special_tokens)
    tokens = await encode_prompt(request, body.model, prompt, body.thinking_settings())
    context = request.app[POOL].card(body.model).context
    ids = await asyncio.to_thread(_as_json, tokens)
    return {"tokens": ids, "count": len(tokens), "max_model_len": context}


async def detokenize(request: web.Request, body: DetokenizeRequest) -> dict[str, object]:
    answer = await ask(request, body.model, Detokenize(0, body.tokens), Detokenized)
    return {"prompt": answer.text, "content": answer.text}


async def encode_prompt(request: web.Request, model: str, prompt: Prompt, thinking: Thinking) -> memoryview:
    (prompt,) = await admit_prompts(request, model, [prompt])
    answer = await ask(request, model, Tokenize(0, prompt, thinking), Tokenized)
    return memoryview(answer.tokens).cast("i")


def _as_json(tokens: memoryview) -> Raw:
    starts = range(0, len(tokens), _IDS_AT_ONCE)
    return Raw(b"[%b]" % b",".join(encode(tokens[at : at + _IDS_AT_ONCE].tolist())[1:-1] for at in starts))
