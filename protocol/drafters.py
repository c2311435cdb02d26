"""What both processes read from a drafter's files: its kind, and whether it was made for a model's shape."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from .checkpoint import model_files, read_json, tensor_names
from .model_config import text_config
from .stamps import Stamps

DrafterKind = Literal["mtp", "assistant", "dflash", "draft_model"]

QWEN_TYPES = ("qwen3_5", "qwen3_5_moe")
NEXTN_TYPES = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
_OTHER_TYPE = re.compile(r"_assistant$|^eagle\d*$|dflash|dspark")
_OTHER_CLASS = re.compile(r"Draft|DFlash|DSpark|Eagle|Speculator|Assistant")


def drafter_kind(config: dict[str, Any]) -> DrafterKind | None:
    """`draft_model` for a model that can also answer by itself. None for a drafter that mlxd cannot run."""
    model_type, head = str(config.get("model_type") or ""), str((config.get("architectures") or [""])[0])
    if model_type.endswith("_mtp"):
        return "mtp"
    if re.fullmatch(r"gemma4\w*_assistant", model_type):
        return "assistant"
    if head == "DFlashDraftModel" or is_dflash2(config):
        return "dflash"
    return None if _OTHER_TYPE.search(model_type) or _OTHER_CLASS.search(head) else "draft_model"


def is_dflash2(config: dict[str, Any]) -> bool:
    return config.get("architectures") == ["DFlash2DraftModel"]


def possible_kinds(model: dict[str, Any]) -> list[DrafterKind]:
    """The kinds that are published for a model with this config, the cheapest first."""
    model_type = str(model.get("model_type") or "")
    if model_type in (*QWEN_TYPES, *NEXTN_TYPES):
        return ["mtp", "dflash"]
    return ["assistant", "dflash"] if model_type.startswith("gemma4") else ["dflash"]


def why_mismatched(drafter: dict[str, Any], model: dict[str, Any]) -> str | None:
    """Compares two configs. A draft model only has to share the tokenizer, which is not in them."""
    kind, own, target = drafter_kind(drafter), text_config(drafter), text_config(model)
    if kind is None:
        return "it is a kind of drafter that mlxd cannot run"
    if kind == "draft_model":
        return None
    if kind not in possible_kinds(model):
        return f"a drafter of its kind, {kind}, does not work with the architecture {model.get('model_type')}"
    expected = {
        "hidden_size": drafter.get("backbone_hidden_size") or own.get("hidden_size"),
        "vocab_size": own.get("vocab_size"),
        "num_hidden_layers": own.get("num_hidden_layers" if kind == "mtp" else "num_target_layers"),
    }
    for key, value in expected.items():
        if value and target.get(key, value) != value:
            return f"it was made for a model whose {key} is {value}, and this one's is {target[key]}"
    return None


def head_prefix(model: dict[str, Any]) -> re.Pattern[str]:
    """Matches the start of the names that an MTP head's tensors have in its model's own files."""
    return re.compile(rf"(.*\.)?mtp\.|model\.layers\.{text_config(model).get('num_hidden_layers')}\.")


def own_head_files(folder: Path) -> list[Path]:
    """Conversions often drop the head and keep its keys in the config, so the tensors' names decide."""
    config = read_json(folder / "config.json")
    if "mtp" not in possible_kinds(config):
        return []
    files, prefix = model_files(folder), head_prefix(config)
    holders = (name for name in files.shards if any(map(prefix.match, tensor_names(folder / name))))
    return [folder / name for name in files.head or holders]


def drafter_weights(source: Path) -> list[Path]:
    """`source` is a drafter's folder. As an `mtp_path` it may also be a file, or a folder of loose files."""
    if not source.is_dir():
        return [source]
    if not any(source.glob("model*.safetensors")):
        return sorted(source.glob("[!.]*.safetensors"))
    files = model_files(source)
    return [source / name for name in files.head or files.shards]


def stamp_drafter(source: Path) -> Stamps:
    """Its weights, and the config beside them. Loading it reports what is wrong with them."""
    with suppress(OSError, ValueError):
        return Stamps.of([source / "config.json", *drafter_weights(source)])
    return Stamps.of([source])
