"""Loads the language model of a vision checkpoint, where mlx-lm's loader needs help with one."""

import re
from pathlib import Path
from typing import Any

from ....protocol.checkpoint import read_json
from ....protocol.vision import TOWER_WEIGHT
from .loader import architecture


def _smolvlm_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """mlx-lm has no class for SmolVLM, whose language model is a Llama under other names."""
    llama = architecture("llama")

    class Model(llama.Model):
        def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
            renamed = {}
            for name, weight in weights.items():
                if not TOWER_WEIGHT.match(name):
                    name = re.sub(r"^(model\.text_model|language_model(\.model)?)\.", "", name)
                    renamed[name if name.startswith("lm_head.") else f"model.{name}"] = weight
            return super().sanitize(renamed)

    return Model, llama.ModelArgs


def _qwen_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """mlx-lm's own, also for fine-tunes saved with `language_model.` before the tower, or repeated."""
    family = architecture(config["model_type"])

    class Model(family.Model):
        def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
            text = {
                re.sub(r"(language_model\.)+", "language_model.", name): weight
                for name, weight in weights.items()
                if not TOWER_WEIGHT.match(name)
            }
            return super().sanitize(text)

    return Model, family.ModelArgs


def loader_options(folder: Path) -> dict[str, Any]:
    """More arguments for mlx-lm's `load_model`."""
    config = read_json(folder / "config.json")
    text = config.get("text_config") or {}
    # transformers keeps these two in other places than mlx-lm's older classes read them from.
    moved = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    if theta := (text.get("rope_parameters") or {}).get("rope_theta"):
        moved["rope_theta"] = theta
    match config.get("model_type"):
        case "idefics3" | "smolvlm":
            from transformers import LlamaConfig

            full = LlamaConfig(**text).to_dict()  # SmolVLM's configs leave out what is a default
            full |= moved | {"rope_theta": full["rope_parameters"]["rope_theta"]}
            return {
                "model_config": full | {"text_config": full},
                "get_model_classes": _smolvlm_classes,
            }
        case "qwen3_vl" | "qwen3_vl_moe" if text:
            return {"model_config": {"text_config": moved | text}, "get_model_classes": _qwen_classes}
        case "qwen3_5" | "qwen3_5_moe":
            return {"get_model_classes": _qwen_classes}
        case "mistral3" if theta:
            return {"model_config": {"text_config": {"rope_theta": theta} | text}}
    return {}
