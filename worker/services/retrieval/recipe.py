"""What a checkpoint declares about its input and output, in the files that sentence-transformers writes."""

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


class Stage:
    """One of the checkpoint's modules, such as `Pooling`, `Dense` or `Normalize`."""

    def __init__(self, kind: str, folder: Path) -> None:
        self.kind, self.folder = class_name(kind), folder
        self.config: Config = read_json(folder / "config.json")


class Recipe:
    def __init__(self, folder: Path) -> None:
        modules = [Stage(each["type"], folder / each["path"]) for each in read_json(folder / "modules.json")]
        transformer, *stages = modules or [Stage("Transformer", folder)]
        if transformer.kind != "Transformer":
            raise ValueError(
                f"modules.json starts with {transformer.kind}, and only Transformer is supported"
            )
        self.folder, self.config = transformer.folder, transformer.config  # the tokenizer is there too
        self.context = retrieval_context(self.folder, self.config)

        text = read_json(self.folder / "sentence_bert_config.json")
        self.lowercase: bool = text.get("do_lower_case", False)
        self.template_variables: Config = (text.get("processing_kwargs") or {}).get("chat_template") or {}
        model = read_json(folder / "config_sentence_transformers.json")
        self.prompt: str = model.get("prompts", {}).get(model.get("default_prompt_name")) or ""

        pools = bool(stages) and stages[0].kind == "Pooling"
        pooling = stages.pop(0).config if pools else {}
        self.pooling = _pooling_modes(pooling)  # empty if none is declared
        self.pooling_is_missing = pools and not pooling  # converters often leave its folder behind
        self.pool_prompt: bool = pooling.get("include_prompt", True)
        self.stages = stages  # those after the pooling


def class_name(path: str) -> str:
    return path.rpartition(".")[2]


def _pooling_modes(config: Config) -> list[str]:
    modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    return [modes] if isinstance(modes, str) else modes
