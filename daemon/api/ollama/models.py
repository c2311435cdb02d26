"""Ollama's view of the models on offer."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from aiohttp import web
from pydantic import model_validator

from ....protocol.events import ModelInfo
from ...catalog.catalog import WorkerKey
from ...catalog.formats import describe_models
from ...catalog.live import LIVE_CONFIG
from ...pool import POOL
from ...pool.records import ModelCard, State
from ..body import Body
from ..fields import ModelName

# Apps compare this with Ollama's releases to decide which features to use, so it is not mlxd's own.
_API_VERSION = "0.13.0"
_NEVER = datetime(2300, 1, 1, tzinfo=UTC).timestamp()
# Continue sends `suffix` only if the template has Go's name for it. To Jinja this is a comment.
_INFILL_MARK = "{# .Suffix #}"
# Apps ask about every model that is listed, and each answer takes a process with a tokenizer.
_DESCRIBERS = ThreadPoolExecutor(2, "describe")


class OllamaModelRequest(Body):
    model: ModelName

    @model_validator(mode="before")
    @classmethod
    def _take_name(cls, data: Any) -> Any:
        """`name` is the older spelling. Go clients send both, one of them empty."""
        if not isinstance(data, dict):
            return data
        return data | {"model": data.get("model") or data.get("name", "")}


async def version(request: web.Request) -> dict[str, Any]:
    return {"version": _API_VERSION}


async def tags(request: web.Request) -> dict[str, Any]:
    return {"models": [_entry(card) for card in request.app[POOL].cards()]}


async def running(request: web.Request) -> dict[str, Any]:
    models = [
        _entry(card)
        | {
            "expires_at": datetime.fromtimestamp(min(card.expires or _NEVER, _NEVER), UTC),
            "size_vram": card.size,
            "context_length": card.context,
        }
        for card in request.app[POOL].cards()
        if card.state is State.READY
    ]
    return {"models": models}


async def show(request: web.Request, body: OllamaModelRequest) -> dict[str, Any]:
    card = request.app[POOL].card(body.model)
    info = card.info
    if info is None and card.kind == "generate" and card.offered:
        key = request.app[LIVE_CONFIG].catalog.find(card.name).key
        info = await asyncio.get_running_loop().run_in_executor(_DESCRIBERS, _describe, key)
    return {
        "modified_at": datetime.fromtimestamp(card.modified, UTC),
        "details": _details(card),
        "template": info.template + _INFILL_MARK * info.infill if info else "",
        "chat_format": info.format if info else {},
        "capabilities": _capabilities(card, info),
        "model_info": {
            "general.architecture": card.architecture,
            "general.parameter_count": card.parameters,
            f"{card.architecture}.embedding_length": card.embedding_length,
            f"{card.architecture}.context_length": card.context,
        },
    }


def _entry(card: ModelCard) -> dict[str, Any]:
    return {
        "name": card.name,
        "model": card.name,
        "modified_at": datetime.fromtimestamp(card.modified, UTC),
        "size": card.size,
        "digest": hashlib.sha256(f"{card.name} {card.size} {card.modified}".encode()).hexdigest(),
        "details": _details(card),
    }


def _details(card: ModelCard) -> dict[str, Any]:
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": _parameter_size(card.parameters),
        "quantization_level": f"Q{card.quantization_bits}" if card.quantization_bits else "",
    }


def _parameter_size(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _capabilities(card: ModelCard, info: ModelInfo | None) -> list[str]:
    if card.kind != "generate" or info is None:
        return ["embedding"] if card.kind == "embed" else []
    has = {
        "completion": True,
        "vision": card.vision,
        "tools": info.tools,
        "thinking": info.thinking,
        "insert": info.infill,
    }
    return [capability for capability in has if has[capability]]


@lru_cache(256)
def _describe(key: WorkerKey) -> ModelInfo:
    load, _ = key
    return describe_models([load])[0]
