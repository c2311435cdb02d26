"""Real `mlxd node` processes, and tiny checkpoints whose heads and layers divide by two and by three."""

import json
import secrets
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

from mlxd.daemon.cli.children import MLXD
from mlxd.daemon.home import Home

from .server import Server, free_port, scratch_environment, wait_until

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


class Node:
    """`with Node(tmp_path, config) as node:` runs `mlxd node`. `prefix` may put it in a network namespace."""

    def __init__(self, root: Path, config: str, host: str = "127.0.0.1", prefix: Sequence[str] = ()) -> None:
        self.env, port = scratch_environment(root), free_port()
        self.home, self.address = Home(Path(self.env["MLXD_HOME"])), f"{host}:{port}"
        self._command = [*prefix, *MLXD, "node", "--host", host, "--port", str(port)]
        self._output = root / "output.txt"
        self.write_config(config)

    def __enter__(self) -> "Node":
        return self.start()

    def __exit__(self, *_) -> None:
        self.stop()

    def write_config(self, text: str) -> None:
        self.home.create()
        self.home.config.write_text(text, encoding="utf-8")

    def start(self) -> "Node":
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                self._command, env=self.env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        wait_until(lambda: self.home.running_url() or self.process.poll() is not None)
        assert self.process.poll() is None, self.output()
        return self

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(40)
        finally:
            self.process.kill()

    def output(self) -> str:
        return self._output.read_text(encoding="utf-8", errors="replace")

    def followers(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children()


def card(server: Server, name: str) -> dict:
    return next(each for each in server.get("/admin/status").json()["models"] if each["name"] == name)


def is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
