"""`/v1/models`, which Anthropic's clients read too."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from ...pool import POOL
from ...pool.records import ModelCard


async def list_models(request: web.Request) -> dict[str, Any]:
    models = [_describe(card) for card in request.app[POOL].cards()]
    return {"object": "list", "data": models, "has_more": False}


async def get_model(request: web.Request) -> dict[str, Any]:
    return _describe(request.app[POOL].card(request.match_info["model"]))


def _describe(card: ModelCard) -> dict[str, Any]:
    inputs = ["audio"] if card.kind == "transcribe" else ["text", "image"] if card.vision else ["text"]
    return {
        "id": card.name,
        "object": "model",
        "created": int(card.modified),
        "owned_by": "mlxd",
        "context_length": card.context,
        "max_model_len": card.context,  # vLLM's name
        "vision": card.vision,
        "architecture": {"input_modalities": inputs},  # OpenRouter's
        # Anthropic's names.
        "type": "model",
        "display_name": card.name,
        "created_at": datetime.fromtimestamp(card.modified, UTC),
        "lifecycle": "active",
        "max_input_tokens": card.context,
    }
