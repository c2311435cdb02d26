"""Questions about an image, beside mlx-vlm's server: `.venv/bin/python benchmarks/images.py FOLDER`.

Each server starts afresh and answers about one image to warm up. Then, for each of a few new images,
it is timed to the first token of a first question, of a follow-up in the same conversation, and of another
question in a new one.

On Linux, give a float32 folder: mlxd widens 16-bit weights for OpenBLAS, and mlx-vlm does not.
"""

import argparse
import base64
import ctypes.util
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from PIL import Image, ImageDraw

from mlxd.daemon.cli.bench.workloads import Target
from mlxd.daemon.cli.client import Daemon
from mlxd.worker.runtime.blas import load_fast_blas

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.server import Server, free_port, wait_until

COLOURS = ("orange", "red", "blue", "green", "yellow", "purple")


def question(text: str, colour: str, size: tuple[int, int]) -> dict[str, Any]:
    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def ask(url: str, model: str, messages: list[dict[str, Any]]) -> tuple[float, str]:
    """Seconds to the first token, and the reply."""
    reply = Target(Daemon(url), model, prompt_words=0, reply_tokens=6).ask("", messages=messages)
    return reply.first_token - reply.sent, reply.text


def measure(url: str, model: str, size: tuple[int, int], rounds: int) -> str:
    ask(url, model, [question("What is this?", COLOURS[0], size)])
    times = []
    for colour in COLOURS[1 : 1 + rounds]:
        opening = question("What colour is the shape?", colour, size)
        first, reply = ask(url, model, [opening])
        turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": "What shape is it?"}]
        follow_up, _ = ask(url, model, [opening, *turns])
        another, _ = ask(url, model, [question("Is the background white?", colour, size)])
        times.append((first, follow_up, another))
        print(f"  {colour}: {reply!r}", file=sys.stderr)
    medians = map(statistics.median, zip(*times, strict=True))
    return "first question {:.2f} s, follow-up {:.2f} s, new conversation {:.2f} s".format(*medians)


@contextmanager
def mlxd(folder: Path) -> Iterator[tuple[str, str]]:
    config = f"[models.vision]\nmodel = {json.dumps(str(folder))}"
    with tempfile.TemporaryDirectory() as scratch, Server(Path(scratch), config=config) as server:
        yield server.url, "vision"


@contextmanager
def mlx_vlm(folder: Path, python: str) -> Iterator[tuple[str, str]]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    same_blas = {"LD_PRELOAD": str(ctypes.util.find_library("openblas"))} if load_fast_blas() else {}
    command = [python, "-m", "mlx_vlm.server", "--host", "127.0.0.1", "--port", str(port), "--model", folder]

    def answers() -> bool:
        assert process.poll() is None, "mlx-vlm's server exited"
        try:
            return bool(ask(url, str(folder), [{"role": "user", "content": "Hello"}]))
        except click.ClickException:
            return False

    with subprocess.Popen(command, env=os.environ | same_blas, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(answers, 600)
            yield url, str(folder)
        finally:
            process.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mlx-vlm", metavar="PYTHON", help="time that server, from this environment")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, choices=range(1, len(COLOURS)), default=3)
    given = parser.parse_args()
    folder = given.folder.resolve()
    with mlx_vlm(folder, given.mlx_vlm) if given.mlx_vlm else mlxd(folder) as (url, model):
        print(measure(url, model, tuple(given.size), given.rounds))
