"""mlx-lm's loader, made to read exactly the files that mlxd chose."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.nn as nn
from mlx_lm import utils

from .replace import replaced


def load_model(folder: Path, shards: Sequence[Path], **options: Any) -> tuple[Any, dict[str, Any]]:
    """A model whose weights are not read yet, and its config. `options` are those of mlx-lm's `load_model`.

    mlx-lm takes no list of files, and loads all that match a pattern. So its search is replaced.
    """
    searches: list[str] = []

    def search(pattern: str) -> list[str]:
        searches.append(pattern)
        return [str(shard) for shard in shards]

    with replaced(utils, "glob", SimpleNamespace(glob=search)) if hasattr(utils, "glob") else nullcontext():
        loaded = utils.load_model(folder, lazy=True, **options)
    if not searches and set(shards) != set(folder.glob("model*.safetensors")):
        raise ValueError("this version of mlx-lm cannot be told which of the folder's weight files to load")
    return loaded


def quantize_like(module: nn.Module, weights: dict[str, Any]) -> None:
    """Takes each layer's quantization from the shapes of its tensors."""
    nn.quantize(
        module,
        class_predicate=lambda path, layer: (
            f"{path}.scales" in weights and utils.infer_quant_config(path, layer, weights)
        ),
    )
