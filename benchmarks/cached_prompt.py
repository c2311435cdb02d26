"""What a cached prompt still costs: `.venv/bin/python benchmarks/cached_prompt.py [TOKENS...]`.

Serves a tiny recurrent model and caches an agent's conversation of each size. Then it times the first token
of the next turns, alone and beside another stream, and that stream's longest gap meanwhile.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from threading import Event
from typing import Any

from mlxd.daemon.cli.client import Daemon

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.server import Server, wait_until

TURNS = 5
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
NO_MARKERS = dict.fromkeys(range(tiny.FIRST_MARKER, tiny.VOCABULARY), -100)
# Prefill never needs the last layer's attention scores, so the cold run takes time linear in its length.
SHAPE = {"family": "qwen3.6", "num_attention_heads": 1, "max_position_embeddings": 262_144}

Messages = list[dict[str, Any]]


def tool_turn(number: int, lines: int) -> Messages:
    call = {"id": f"call{number}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    source = "".join(f"def step_{number}_{line}(x): return x + {line}\n" for line in range(lines))
    return [
        {"role": "assistant", "reasoning_content": "Read the next file.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": source},
    ]


def count(server: Server, messages: Messages) -> int:
    response = server.post("/tokenize", {"messages": messages, "tools": TOOLS})
    assert response.status == 200, response.text
    return response.json()["count"]


def stream(server: Server, messages: Messages, max_tokens: int) -> Iterator[dict[str, Any]]:
    """The chunks that hold text or usage."""
    body = {"model": "tiny", "messages": messages, "tools": TOOLS, "max_tokens": max_tokens}
    for chunk in Daemon(server.url).chat(body | {"logit_bias": NO_MARKERS}):
        delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
        if chunk.get("usage") or delta.get("content") or delta.get("reasoning_content"):
            yield chunk


def next_turn(server: Server, messages: Messages) -> tuple[float, dict[str, Any]]:
    """Seconds to the first token, and the usage."""
    messages += tool_turn(len(messages), 1)
    began = time.perf_counter()
    chunks = [(time.perf_counter(), chunk) for chunk in stream(server, messages, 8)]
    return chunks[0][0] - began, chunks[-1][1]["usage"]


def listen(server: Server, arrivals: list[float], stop: Event) -> None:
    for _ in stream(server, [{"role": "user", "content": "Go on."}], 100_000):
        arrivals.append(time.perf_counter())
        if stop.is_set():
            return


def longest_gap_ms(arrivals: list[float]) -> float:
    return 1000 * max(later - earlier for earlier, later in pairwise(arrivals))


def measure(server: Server, tokens: int) -> str:
    messages: Messages = [{"role": "user", "content": f"Read {tokens} tokens of this project."}]
    turn_tokens = count(server, messages + tool_turn(100, 10)) - count(server, messages)
    while (missing := tokens - count(server, messages)) > 0:
        for _ in range(1 + missing // (2 * turn_tokens)):
            messages += tool_turn(len(messages), 10)
    cold, _ = next_turn(server, messages)
    alone = [next_turn(server, messages)[0] for _ in range(TURNS)]
    arrivals, stop = [], Event()
    with ThreadPoolExecutor(1) as pool:
        listener = pool.submit(listen, server, arrivals, stop)
        try:
            wait_until(lambda: listener.done() or len(arrivals) > 500)
            undisturbed = len(arrivals)
            beside = [next_turn(server, messages) for _ in range(TURNS)]
        finally:
            stop.set()
        listener.result()
    usage = beside[-1][1]
    return (
        f"{usage['prompt_tokens']:,} tokens, {usage['prompt_tokens_details']['cached_tokens']:,} cached; "
        f"first token: cold {cold:.1f} s, cached {statistics.median(alone):.3f} s, "
        f"beside a stream {statistics.median(seconds for seconds, _ in beside):.3f} s (medians of {TURNS}); "
        f"that stream's longest gap: {longest_gap_ms(arrivals[undisturbed - 1 :]):.0f} ms, "
        f"undisturbed {longest_gap_ms(arrivals[:undisturbed]):.0f} ms"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.build("recurrent", Path(scratch, "tiny"), **SHAPE)
        with Server(Path(scratch), config=f'[models.tiny]\nmodel = "{model}"') as running:
            for size in map(int, sys.argv[1:] or (10_000, 100_000)):
                print(measure(running, size), flush=True)
