"""mlx-lm's loader, made to read exactly the files that mlxd chose."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import utils

from ....protocol.checkpoint import INDEX, read_json, shard_paths
from ..weights import Weights, read_weights
from .guard import internal
from .replace import replaced


def load_model(folder: Path, **options: Any) -> tuple[Any, dict[str, Any]]:
    """A model whose weights are not read yet, and its config. `options` are for mlx-lm's `load_model`."""
    with reading_only(utils, folder):
        return utils.load_model(folder, lazy=True, **options)


@contextmanager
def reading_only(loader: Any, folder: Path) -> Iterator[None]:
    """`loader` is the module of mlx-lm or of mlx-vlm that loads a model. Its failures get their causes.

    Neither takes a list of files: with no index, they load all that match a pattern. So the index is hidden
    and the search is replaced. So is the JSON reader, which refuses the byte-order mark of some editors.
    """
    shards, searches = shard_paths(folder), []

    def search(pattern: str) -> list[str]:
        searches.append(pattern)
        return [str(shard) for shard in shards]

    def read(file: Any) -> Any:
        return {} if Path(file.name).name == INDEX else read_json(Path(file.name))

    stand_ins = {"glob": SimpleNamespace(glob=search), "json": SimpleNamespace(**vars(json) | {"load": read})}
    with replaced(*((loader, name, stand_ins[name]) for name in stand_ins.keys() & vars(loader))):
        try:
            yield
        except RuntimeError:
            read_weights(shards)  # names the damaged file, which the loader's error does not
            raise
        except (ArithmeticError, AssertionError, KeyError, TypeError) as error:
            cause = " ".join(repr(error).split())[:300]
            raise ValueError(
                f"no model can be built from the values in {folder}/config.json: {cause}"
            ) from error
    if not searches and set(shards) != set(folder.glob("model*.safetensors")):
        raise ValueError("this version of mlx-lm cannot be told which of the folder's weight files to load")


def architecture(model_type: str) -> Any:
    """mlx-lm's module for a family, whose layers mlxd's drafters and embedders are built from."""
    return internal(f"models.{getattr(utils, 'MODEL_REMAPPING', {}).get(model_type, model_type)}")


def load_weights(module: nn.Module, weights: Weights, allow_spare: bool = False) -> None:
    """Fill a module that mlxd built, lazily. Each layer is quantized as the shapes of its tensors say."""

    def quantization(path: str, layer: nn.Module) -> Any:
        return f"{path}.scales" in weights and utils.infer_quant_config(path, layer, weights)

    nn.quantize(module, class_predicate=quantization)
    names = [name for name, _ in tree_flatten(module.parameters())]
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"the checkpoint lacks {len(missing)} of its weights, such as {missing[0]}")
    module.load_weights([(name, weights[name]) for name in (names if allow_spare else weights)])
    module.eval()
