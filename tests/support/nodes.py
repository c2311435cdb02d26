"""Real `mlxd node` processes, and tiny checkpoints whose heads and layers divide by two and by three."""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path

import psutil

from mlxd.daemon.cli.children import MLXD
from mlxd.daemon.home import Home

from .server import Daemon, free_port

KEY = secrets.token_hex(32)
_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 96,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
_ROPE = {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 64}
# For each kind of cache, the arguments of `tiny.build`. mlx-lm splits all of these both ways.
CHECKPOINTS = {
    "full": ("full", _SHAPE | {"model_type": "qwen2"}),
    "window": (
        "full",
        _SHAPE
        | {"model_type": "ministral3", "rope_parameters": _ROPE, "sliding_window": 8}
        | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2},
    ),
    "recurrent": (
        "recurrent",
        _SHAPE | {"mtp": True, "vocab_size": 324, "linear_num_key_heads": 6, "linear_num_value_heads": 6},
    ),
}


def table(name: str, folder: Path, **settings: object) -> str:
    lines = [f"{key} = {json.dumps(value)}" for key, value in ({"model": str(folder)} | settings).items()]
    return "\n".join([f"[models.{name}]", *lines, ""])


def config(*tables: str, key: str = KEY, **settings: object) -> str:
    lines = [f"{name} = {json.dumps(value)}" for name, value in ({"node_key": key} | settings).items()]
    return "\n".join([*lines, *tables, ""])


class Node(Daemon):
    """`with Node(tmp_path, config) as node:` runs `mlxd node`. `prefix` may put it in a network namespace."""

    def __init__(self, root: Path, config: str, host: str = "127.0.0.1", prefix: Sequence[str] = ()) -> None:
        super().__init__(root, [*prefix, *MLXD, "node", "--host", host], free_port())
        self.address = f"{host}:{self.port}"
        self.write_config(config)

    def ranks(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children()

    def _is_up(self) -> bool:
        return bool(Home(self.home).running_url())
