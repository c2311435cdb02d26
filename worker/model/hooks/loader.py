"""mlx-lm's loader, made to read exactly the files that mlxd chose."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.nn as nn
from mlx_lm import utils

from ....protocol.checkpoint import read_json
from ..weights import read_weights
from .guard import internal
from .replace import replaced


def load_model(folder: Path, shards: Sequence[Path], **options: Any) -> tuple[Any, dict[str, Any]]:
    """A model whose weights are not read yet, and its config. `options` are those of mlx-lm's `load_model`.

    mlx-lm takes no list of files, and loads all that match a pattern. So its search is replaced. So is
    its JSON reader, which refuses the byte-order mark that some editors write.
    """
    searches: list[str] = []

    def search(pattern: str) -> list[str]:
        searches.append(pattern)
        return [str(shard) for shard in shards]

    stand_ins = {
        "glob": SimpleNamespace(glob=search),
        "json": SimpleNamespace(**vars(json) | {"load": lambda file: read_json(Path(file.name))}),
    }
    with ExitStack() as stack:
        for name in stand_ins.keys() & vars(utils):
            stack.enter_context(replaced(utils, name, stand_ins[name]))
        try:
            loaded = utils.load_model(folder, lazy=True, **options)
        except RuntimeError:
            read_weights(shards)  # names the damaged file, which mlx-lm's error does not
            raise
        except (ArithmeticError, AssertionError, KeyError, TypeError) as error:
            cause = " ".join(repr(error).split())[:300]
            raise ValueError(
                f"no model can be built from the values in {folder}/config.json: {cause}"
            ) from error
    if not searches and set(shards) != set(folder.glob("model*.safetensors")):
        raise ValueError("this version of mlx-lm cannot be told which of the folder's weight files to load")
    return loaded


def architecture(model_type: str) -> Any:
    """mlx-lm's module for a family, whose layers mlxd's drafters and embedders are built from."""
    return internal(f"models.{getattr(utils, 'MODEL_REMAPPING', {}).get(model_type, model_type)}")


def quantize_like(module: nn.Module, weights: dict[str, Any]) -> None:
    """Takes each layer's quantization from the shapes of its tensors."""
    nn.quantize(
        module,
        class_predicate=lambda path, layer: (
            f"{path}.scales" in weights and utils.infer_quant_config(path, layer, weights)
        ),
    )
