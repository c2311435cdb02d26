"""Random adapters for a tiny checkpoint, made by mlx-lm's own tuner, and the same in PEFT's layout."""

import json
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from mlxd.protocol.adapter import Adapter, stamp_adapter


def train(
    model: Path, folder: Path, *, seed=0, rank=4, layers=16, keys=None, kind="lora", spread=0.1
) -> Path:
    module, _ = load_model(model)
    module.freeze()
    parameters = {"rank": rank, "scale": 2.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(module, layers, parameters, use_dora=kind == "dora")
    mx.random.seed(seed)
    weights = {
        name: weight * mx.random.uniform(0.8, 1.2, weight.shape)
        if name.endswith(".m")
        else spread * mx.random.normal(weight.shape)
        for name, weight in tree_flatten(module.trainable_parameters())
    }
    config = {"fine_tune_type": kind, "num_layers": layers, "lora_parameters": parameters}
    return save(folder, config, weights, "adapters.safetensors")


def save(folder: Path, config: dict, weights: dict, name="adapter_model.safetensors") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / name), weights)
    return folder


def peft_tensors(adapter: Path) -> dict[str, mx.array]:
    """With the names and shapes that PEFT saves for transformers' classes."""
    tensors = {}
    for name, weight in mx.load(str(adapter / "adapters.safetensors")).items():
        path, _, leaf = name.replace("language_model.model.", "model.language_model.").rpartition(".")
        path, letter = f"base_model.model.{path}", leaf[-1].upper()
        if leaf == "m":
            tensors[f"{path}.lora_magnitude_vector"] = weight
        elif weight.ndim == 3:
            for expert, part in enumerate(weight):
                tensors[f"{path.replace('switch_mlp', f'experts.{expert}')}.lora_{letter}.weight"] = part
        elif path.endswith("embed_tokens"):
            tensors[f"{path}.lora_embedding_{letter}"] = weight.T
        else:
            tensors[f"{path}.lora_{letter}.weight"] = weight.T
    return tensors


def listed(*folders: Path) -> tuple[Adapter, ...]:
    return tuple(Adapter(str(folder), stamp_adapter(folder).version) for folder in folders)
