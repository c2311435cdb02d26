"""Does one request hurt another? `python benchmarks/limits.py [WORD...]` runs the cases whose names match.

Each case sends an input at its limit, or at ten times its usual size, to a server with nearly free models.
Meanwhile one client streams from the same model, and another asks it short questions. The columns are:

    took    seconds until the answer or the refusal
    added   the most memory that all the server's processes held beyond what they had before, in MB
    kept    how much of that they still held a few seconds later
    pause   the stream's longest gap, in seconds
    wait    the longest that a short question took

Nothing is subtracted from the memory. Keys and values rightly take as much of it as the memory budget allows,
so the cases that fill many rows with long prompts go to a model whose budget is 100 MB.
"""

import argparse
import http.client
import importlib
import json
import pkgutil
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import limit_cases
from limit_cases import CHAT, CONTEXT, Case, chat
from support import vision
from support.server import Server, model_tables
from timed import models

REFUSAL_SECONDS = 2
BOUNDS = {"added": 400, "kept": 100, "pause": 1, "wait": 2}  # what is kept includes caches of a fixed size

_SETTLE_SECONDS = 3
_DRIFT_MB = 100  # memory that earlier cases left could hide a later one's, so the server then restarts
# Like Solar's and Cohere's, this template searches all calls for each result.
_SLOW_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{% if m.role == 'tool' %}{% for other in messages %}{% for call in other.tool_calls or [] %}"
    "{% if call.id == m.tool_call_id %} from {{ call.function.name }}{% endif %}"
    "{% endfor %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build_models(root: Path) -> dict[str, Path]:
    folders = models.build(root, None)
    curve = {"pass_ms": [(1, 10), (2048, 20)], "tile": 1, "read": 0, "pair": 0, "expand": 0}
    _update(folders["text"] / "config.json", curve=curve, max_position_embeddings=CONTEXT)
    folders["slow"] = shutil.copytree(folders["text"], root / "slow")
    _update(folders["slow"] / "tokenizer_config.json", chat_template=_SLOW_TEMPLATE)
    # Images are resized to 4 megapixels, as for the released Qwen3-VL. Huge patches keep the tower cheap.
    patch, shapes = 128, json.loads(str(vision.reference("qwen3-vl")["shapes"]))
    name = next(name for name in shapes if name.endswith("patch_embed.proj.weight"))
    weights = vision.seeded_weights(shapes | {name: [*shapes[name][:-2], patch, patch]})
    folder = folders["vision"] = vision.write("qwen3-vl", root / "large-images", weights)
    tower = vision.KINDS["qwen3-vl"].config["vision_config"] | {"patch_size": patch}
    _update(folder / "config.json", vision_config=tower)
    size = {"shortest_edge": 1 << 16, "longest_edge": 1 << 22}
    _update(folder / "preprocessor_config.json", patch_size=patch, size=size)
    return folders


def config_for(folders: dict[str, Path]) -> str:
    settings = 'image_hosts = ["127.0.0.1"]\n[defaults]\ntrust_remote_code = true\nspeculation = false'
    tables = model_tables(folders | {"tight": folders["text"]})
    return "\n".join([settings, *tables, 'memory_share = "100MB"'])


def _update(file: Path, **values: object) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def megabytes(server: Server) -> float:
    daemon, total = psutil.Process(server.process.pid), 0
    for process in (daemon, *daemon.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e6


def send(server: Server, route: str, body: bytes, seconds: float | None = None) -> tuple[int, str, float]:
    """The status, the cause of a refusal, and the time taken. The status is 0 if the client left first."""
    began = time.monotonic()
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        with suppress(ConnectionError):  # a refusal can come before all is sent
            connection.request("POST", route, body, {"Content-Type": "application/json"})
        connection.sock.settimeout(seconds or 120)
        try:
            response = connection.getresponse()
            reply = response.read()
        except TimeoutError:
            return 0, "", time.monotonic() - began
    took = time.monotonic() - began
    error = json.loads(reply)["error"] if response.status >= 400 else ""
    return response.status, error["message"] if isinstance(error, dict) else error, took


@contextmanager
def sampling(measure: Callable[[], float], rest: float) -> Iterator[list[float]]:
    """Takes a measure again and again on a thread, from before the block begins until after it ends."""
    values, done = [measure()], threading.Event()

    def repeat() -> None:
        while not done.wait(rest):
            values.append(measure())
        values.append(measure())

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield values
        finally:
            done.set()
            repeating.result()


@contextmanager
def streaming(server: Server, model: str) -> Iterator[list[float]]:
    """The time of each chunk of an endless reply."""
    body = {"model": model, "prompt": "Once upon", "stream": True, "ignore_eos": True, "max_tokens": -1}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"logprobs": 1}))
        response = connection.getresponse()

        def next_token() -> float:
            while b"token_logprobs" not in (line := response.readline()):
                assert line, "the stream has ended"
            return time.monotonic()

        with sampling(next_token, 0) as times:
            yield times


def run(server: Server, case: Case) -> bool:
    """Prints the case's row, and returns whether it kept within the bounds."""
    bodies = [case.body() for _ in range(case.clients)]
    bodies = [
        body if isinstance(body, bytes) else json.dumps({"model": case.model} | body).encode()
        for body in bodies
    ]
    neighbour = _neighbour(case.model)
    question = json.dumps(chat(model=neighbour, max_tokens=1)).encode()

    def ask() -> float:
        status, cause, took = send(server, CHAT, question)
        assert status == 200, cause
        return took

    with (
        streaming(server, neighbour) as times,
        sampling(ask, 0.2) as waits,
        sampling(lambda: megabytes(server), 0.01) as memory,
        ThreadPoolExecutor(case.clients) as clients,
    ):
        outcomes = list(clients.map(lambda body: send(server, case.route, body, case.leave_after), bodies))
    deadline = time.monotonic() + _SETTLE_SECONDS
    while (kept := megabytes(server) - memory[0]) > 30 and time.monotonic() < deadline:
        time.sleep(0.1)

    status, cause, took = max(outcomes)
    pause = max(later - earlier for earlier, later in pairwise(times))
    figures = {"added": max(memory) - memory[0], "kept": kept, "pause": pause, "wait": max(waits)}
    faults = [name for name, bound in BOUNDS.items() if figures[name] >= bound]
    if status >= 500 or (status != 200 and case.must_answer) or not (status or case.leave_after):
        faults.append("outcome")
    if status >= 400 and took >= REFUSAL_SECONDS:
        faults.append("took")
    row = f"{case.name:52} {status or 'left':>6} {took:6.2f} {figures['added']:6.0f} {kept:5.0f} {pause:6.2f}"
    print(f"{row} {max(waits):5.2f}  {f'FAILS {faults} ' * bool(faults)}{cause[:90]}", flush=True)
    return not faults


def _neighbour(model: str) -> str:
    return "text" if model in ("embed", "rerank") else model


def warm_up(server: Server, model: str) -> None:
    """What a model's first request loads is no part of a later one's cost."""
    url = f"data:image/png;base64,{vision.encoded(vision.sample_image(0))}"
    route, body = {
        "text": (CHAT, chat(response_format={"type": "json_object"})),
        "tight": (CHAT, chat(response_format={"type": "json_object"})),
        "slow": (CHAT, chat()),
        "vision": (CHAT, chat([{"type": "image_url", "image_url": {"url": url}}])),
        "embed": ("/v1/embeddings", {"input": "Hi"}),
        "rerank": ("/v1/rerank", {"query": "Hi", "documents": ["Hi"]}),
    }[model]
    response = server.post(route, body | {"model": model})
    assert response.status == 200, response.text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="parts of the names of cases, or of their modules")
    words = parser.parse_args().words or [""]
    cases = [
        case
        for module in pkgutil.iter_modules(limit_cases.__path__)
        for case in importlib.import_module(f"limit_cases.{module.name}").CASES
        if any(word in f"{module.name}: {case.name}" for word in words)
    ]
    print(f"{'':52} status   took  added  kept  pause  wait")
    passed = []
    with tempfile.TemporaryDirectory() as root:
        config = config_for(build_models(Path(root)))
        while cases:
            with Server(Path(root), config=config) as server:
                model = cases[0].model
                for name in {model, _neighbour(model)}:
                    warm_up(server, name)
                _wait_until_idle(server)
                clean = megabytes(server)
                while cases and cases[0].model == model and megabytes(server) < clean + _DRIFT_MB:
                    passed.append(run(server, cases.pop(0)))
    print(f"{sum(passed)} of {len(passed)} cases keep within the bounds")
    return not all(passed)


def _wait_until_idle(server: Server) -> None:
    """The spare worker is still importing."""
    before = 0.0
    while abs((now := megabytes(server)) - before) > 0.5:
        before = now
        time.sleep(1)


if __name__ == "__main__":
    sys.exit(main())
