"""Loads one of mlx-lm's language models, with the help that its loader needs for a vision checkpoint."""

from functools import partial
from pathlib import Path
from typing import Any

from ....protocol.checkpoint import read_json
from ....protocol.vision import TOWER_WEIGHT
from ..weights import Renames, Weights, renamed
from .loader import architecture, load_model

# mlx-lm has no class for SmolVLM, whose language model is a Llama under other names.
_SMOLVLM_NAMES = {r"^(model\.text_model|language_model(\.model)?)\.": "", r"^(?!lm_head\.)": "model."}
_QWEN_NAMES = {r"(language_model\.)+": "language_model."}  # some fine-tunes repeat it


def load(folder: Path, trust_remote_code: bool) -> tuple[Any, dict[str, Any]]:
    config, options = read_json(folder / "config.json"), {}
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
            options["model_config"] = full | {"text_config": full}
            options["get_model_classes"] = partial(_without_tower, _SMOLVLM_NAMES, "llama")
        case "qwen3_vl" | "qwen3_vl_moe" as family if text:
            options["model_config"] = {"text_config": moved | text}
            options["get_model_classes"] = partial(_without_tower, _QWEN_NAMES, family)
        case "qwen3_5" | "qwen3_5_moe" as family:
            options["get_model_classes"] = partial(_without_tower, _QWEN_NAMES, family)
        case "mistral3" if theta:
            options["model_config"] = {"text_config": {"rope_theta": theta} | text}
    return load_model(folder, trust_remote_code=trust_remote_code, **options)


def _without_tower(renames: Renames, model_type: str, config: dict[str, Any]) -> tuple[Any, Any]:
    """A family's classes, made to skip the tower's weights under any of their names."""
    family = architecture(model_type)

    class Model(family.Model):
        def sanitize(self, weights: Weights) -> Weights:
            return super().sanitize(renamed(weights, {f"^{TOWER_WEIGHT.pattern}": None, **renames}))

    return Model, family.ModelArgs
