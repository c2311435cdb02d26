"""Whether a checkpoint can read images. The daemon asks before a worker has loaded, and the worker after."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from .checkpoint import model_files, read_json, tensor_names
from .errors import RequestError

MAX_IMAGES = 100  # in one request
TEXT_ONLY = "this model reads only text"

# The names of a tower's weights, at Hugging Face and in mlx-community's conversions. Some trainers save the
# tower under the language model's prefix.
TOWER_PREFIX = re.compile(r"(model\.)?(language_model\.)*")
TOWER_WEIGHT = re.compile(
    TOWER_PREFIX.pattern
    + r"(visual|vision_(tower|model|embedder)|multi_modal_projector|connector|embed_vision)\."
)

FAMILIES = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen"),
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4_unified",
    "mistral3": "pixtral",
    "idefics3": "smolvlm",
    "smolvlm": "smolvlm",
}


class VisionSupport(NamedTuple):
    family: str | None = None  # None: it is served as a text model
    obstacle: str = ""  # why, if it was made to read images


def tower_files(folder: Path) -> list[Path]:
    """The files that may hold the tower's weights. Where two have a tensor, the later one's is used."""
    files = model_files(folder)
    return [folder / name for name in files.tower + files.shards]


def vision_support(folder: Path, config: dict[str, Any]) -> VisionSupport:
    if not config.get("vision_config"):
        return VisionSupport()
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        return VisionSupport(None, f"mlxd has no vision tower for {config.get('model_type')}")
    names = (name for file in tower_files(folder) for name in tensor_names(file))
    if not any(map(TOWER_WEIGHT.match, names)):
        return VisionSupport(None, "its vision weights were left out when it was converted")
    if not has_image_settings(folder) and released_image_settings(config) is None:
        return VisionSupport(None, "its preprocessor_config.json is missing")
    return VisionSupport(family)


def has_image_settings(folder: Path) -> bool:
    separate = (folder / "preprocessor_config.json").exists()
    return separate or "image_processor" in read_json(folder / "processor_config.json")


def released_image_settings(config: dict[str, Any]) -> dict[str, Any] | None:
    """For conversions that leave theirs out, as OptiQ's do. None where a family's releases differ in them."""
    tower = config["vision_config"]
    match FAMILIES[config["model_type"]]:
        case "qwen":
            return {
                "patch_size": tower.get("patch_size", 16),
                "merge_size": tower.get("spatial_merge_size", 2),
                "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
                "image_mean": [0.5] * 3,
                "image_std": [0.5] * 3,
            }
        case "gemma4" | "gemma4_unified":  # the rest are transformers' defaults
            return {key: tower[key] for key in ("patch_size", "pooling_kernel_size") if key in tower}
    return None


def image_note(cause: str) -> str:
    """What the model reads in place of an image."""
    return f"[image omitted: {cause}]"


def image_error(number: int | None, cause: str) -> RequestError:
    """Images count from 1 through the whole request."""
    # At these first words Claude Code drops the image. At others it sends it again in every turn.
    return RequestError(f"Could not process image{f' {number}' if number else ''}: {cause}.")
