"""What a model's files suggest about it, for those who ask before a worker has loaded and measured it."""

import re
from pathlib import Path

from ...protocol.checkpoint import read_json
from ...protocol.commands import Load
from ..config.budget import guess_tokens
from ..config.catalog import ServedModel
from ..config.formats import describe_models

_MTP_TENSOR = re.compile(rb'["./]mtp\.')
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


def find_abilities(load: Load) -> list[str]:
    (info,) = describe_models([load])
    return ["tools"] * info.tools + ["thinking"] * info.thinking


def guess_context(model: ServedModel, budget: int) -> int | None:
    fitting = model.token_bytes and guess_tokens(budget - model.weight_bytes, model.token_bytes)
    return min(filter(None, (model.checkpoint.context, model.settings.context, fitting)), default=None)


def guess_drafters(load: Load) -> list[str]:
    """By the names that a worker reports."""
    if not load.speculation:
        return []
    has_head = bool(load.mtp_path) or _has_mtp_head(Path(load.folder))
    return ["ngram"] + ["mtp"] * has_head + ["draft_model"] * bool(load.draft_folder)


def _has_mtp_head(folder: Path) -> bool:
    """Conversions often drop the head and keep its keys in the config, so the tensors' names decide."""
    if not read_json(folder / "config.json").get("model_type", "").startswith("qwen3_5"):
        return False
    if any(folder.glob("mtp*.safetensors")) or any(folder.glob("mtp/*.safetensors")):
        return True
    for path in folder.glob("model*.safetensors"):
        with path.open("rb") as file:
            if _MTP_TENSOR.search(file.read(min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER))):
                return True
    return False
