"""What a checkpoint declares about its input and output, in the files that sentence-transformers writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....protocol.checkpoint import read_json
from ....protocol.model_config import retrieval_context

Config = dict[str, Any]

# Older checkpoints have a flag for each mode. Several modes are concatenated in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Stage:
    """A module that follows the pooling, such as `Dense` or `Normalize`."""

    kind: str
    folder: Path
    config: Config


@dataclass(frozen=True)
class Recipe:
    folder: Path  # of the transformer and its tokenizer
    config: Config
    context: int | None
    lowercase: bool
    prompt: str  # goes before every text
    pooling: tuple[str, ...]  # empty if none is declared
    pooling_is_missing: bool  # declared, but its folder was left behind, as converters often do
    pool_prompt: bool
    stages: tuple[Stage, ...]
    template_variables: Config  # for a reranker's prompt


def class_name(path: str) -> str:
    return path.rpartition(".")[2]


def read_recipe(folder: Path) -> Recipe:
    modules = [
        Stage(
            class_name(entry["type"]),
            folder / entry["path"],
            read_json(folder / entry["path"] / "config.json"),
        )
        for entry in read_json(folder / "modules.json")
    ] or [Stage("Transformer", folder, read_json(folder / "config.json"))]
    transformer, *stages = modules
    if transformer.kind != "Transformer":
        raise ValueError(f"modules.json starts with {transformer.kind}, and only Transformer is supported")
    pools = bool(stages) and stages[0].kind == "Pooling"
    pooling = stages.pop(0).config if pools else {}
    config = transformer.config
    text = read_json(transformer.folder / "sentence_bert_config.json")
    model = read_json(folder / "config_sentence_transformers.json")
    return Recipe(
        folder=transformer.folder,
        config=config,
        context=retrieval_context(transformer.folder, config),
        lowercase=text.get("do_lower_case", False),
        prompt=model.get("prompts", {}).get(model.get("default_prompt_name")) or "",
        pooling=_pooling_modes(pooling),
        pooling_is_missing=pools and not pooling,
        pool_prompt=pooling.get("include_prompt", True),
        stages=tuple(stages),
        template_variables=(text.get("processing_kwargs") or {}).get("chat_template") or {},
    )


def _pooling_modes(config: Config) -> tuple[str, ...]:
    modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    return (modes,) if isinstance(modes, str) else tuple(modes)
