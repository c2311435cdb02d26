"""Three models, room for two and 32 clients, under cancels, kills, freezes and reloads.

For a long run with a report:

    MLXD_CHAOS_SECONDS=600 MLXD_CHAOS_SEED=1 pytest -s tests/daemon/pool/test_chaos.py
"""

import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from statistics import median

import psutil
import pytest

from support.recital import Listener, copies, recital
from support.server import Server, wait_until

SECONDS = float(os.environ.get("MLXD_CHAOS_SECONDS", "6"))
SEED = int(os.environ.get("MLXD_CHAOS_SEED", "0"))
CLIENTS = 32
SETTINGS = 'memory_budget = "90MB"\ndisk_cache_size = "50MB"\nhang_timeout = 2\n'
RELOADS = ("max_queue = 100\n", "defaults.top_k = 5\n", "defaults.max_batch = 16\n", "mistake = true\n", "")
CLEAR_ERRORS = ("crashed the worker", "its worker crashed")


def client(server, seed, done):
    rng, counts = random.Random(seed), Counter()
    while not done.is_set():
        body, text = recital(rng.choice("abc"), rng.choice([1, 20, 200, 600]), rng.randrange(50))
        with closing(Listener(server, body)) as listener:
            if rng.random() < 0.1:
                time.sleep(rng.random())  # it leaves while queued, in prefill or decoding
                counts["cancelled"] += 1
                continue
            leaves_at = rng.randint(1, len(text)) if rng.random() < 0.1 else float("inf")
            assert text.startswith(listener.read(leaves_at))
            if listener.error:
                assert any(words in listener.error for words in CLEAR_ERRORS), listener.error
                assert not listener.finish
                counts["clear errors"] += 1
            elif len(listener.text) >= leaves_at:
                counts["cancelled"] += 1
            else:
                assert (listener.text, listener.finish) == (text, "length")
                counts["right texts"] += 1
    return counts


def disturb(server, config, rng, kind):
    if kind == "reloads":
        extra = rng.choice(RELOADS)
        server.write_config(SETTINGS + extra + config)
        assert server.post("/admin/reload").status == (400 if "mistake" in extra else 200)
        return

    also_loading = rng.random() < 0.2

    def victims():
        models = server.get("/admin/status").json()["models"]
        return [card["pid"] for card in models if card["pid"] and (card["info"] or also_loading)]

    with suppress(ProcessLookupError):
        os.kill(rng.choice(wait_until(victims)), signal.SIGKILL if kind == "kills" else signal.SIGSTOP)


@pytest.mark.timeout(SECONDS + 300)
def test_every_request_ends_with_the_right_text_or_a_clear_error(tmp_path, echo_folders):
    rng, counts, done = random.Random(SEED), Counter(), threading.Event()
    config = copies(echo_folders["qwen3"], tmp_path, "abc")
    workers, samples = set(), []
    with Server(tmp_path, config=SETTINGS + config) as server, ThreadPoolExecutor(CLIENTS) as pool:
        daemon, began = psutil.Process(server.process.pid), time.monotonic()
        clients = [pool.submit(client, server, rng.random(), done) for _ in range(CLIENTS)]
        try:
            for round_, kind in enumerate(itertools.cycle(["kills", "reloads", "freezes"])):
                if round_ >= 3 and time.monotonic() - began > SECONDS:
                    break
                disturb(server, config, rng, kind)
                counts[kind] += 1
                time.sleep(rng.uniform(0, min(SECONDS / 6, 4)))
                workers.update(running := server.workers())
                assert len(running) <= 2
                samples.append((time.monotonic() - began, daemon.memory_info().rss / 1e6, daemon.num_fds()))
        finally:
            done.set()
        counts += sum((future.result() for future in clients), Counter())
        wait_until(lambda: not server.get("/admin/status").json()["requests"])
        counts["worker restarts"] = server.get("/admin/status").json()["counters"]["worker_restarts"]
        workers.update(server.workers())
        assert server.stop() == 0

    print(f"\nseed {SEED}, {samples[-1][0]:.0f} s: {dict(counts)}")
    for seconds, megabytes, files in samples[:: max(1, len(samples) // 10)]:
        print(f"{seconds:5.0f} s  {megabytes:5.1f} MB  {files:3} open files")
    assert counts["right texts"]
    assert not [worker for worker in workers if worker.is_running()]
    assert not list((server.home / "sockets").iterdir())
    assert "Traceback" not in server.output()
    middle, last = samples[len(samples) // 3 : 2 * len(samples) // 3], samples[2 * len(samples) // 3 :]
    assert median(s[1] for s in last) < median(s[1] for s in middle) + 10
    assert max(s[2] for s in samples) < 2 * CLIENTS + 50
