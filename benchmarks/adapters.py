"""What adapters cost in decoding: `.venv/bin/python benchmarks/adapters.py FOLDER`.

The adapters are random, of rank 8, on every linear layer of the last 16 blocks, as mlx-lm trains by default.
"""

import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.adapters import train
from support.server import Server

ROUNDS, TOKENS = 3, 16
BATCHES = (["base"], ["a"], ["base"] * 4, ["a"] * 4, ["base", "a", "b", "c"])


def tokens_per_second(server: Server, names: list[str]) -> float:
    def complete(name: str) -> int:
        body = {"model": name, "prompt": "One, two,", "max_tokens": TOKENS, "temperature": 0}
        return server.post("/v1/completions", body).json()["usage"]["completion_tokens"]

    with ThreadPoolExecutor(len(names)) as threads:
        began = time.perf_counter()
        return sum(threads.map(complete, names)) / (time.perf_counter() - began)


def main(model: Path, root: Path) -> None:
    config = f"defaults.speculation = false\nmodels.base.model = {json.dumps(str(model))}\n"
    for seed, name in enumerate("abc"):
        folder = train(model, root / name, seed=seed, rank=8, spread=0.01)
        config += f"models.{name} = {{model = 'base', adapter = {json.dumps(str(folder))}}}\n"
    with Server(root, config=config) as server:
        tokens_per_second(server, BATCHES[-1])
        rounds = [[tokens_per_second(server, names) for names in BATCHES] for _ in range(ROUNDS)]
    for names, speeds in zip(BATCHES, zip(*rounds, strict=True), strict=True):
        print(f"{', '.join(names):24} {statistics.median(speeds):7.1f} tokens/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))
