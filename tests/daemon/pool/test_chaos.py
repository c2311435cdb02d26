"""Three models and 32 clients on a budget that holds two models, or one with a long prompt.

Meanwhile clients leave, workers are killed and frozen, folders vanish and return, and the config is reloaded
and caught mid-save. For a long run with a report:

    MLXD_CHAOS_SECONDS=600 MLXD_CHAOS_SEED=1 pytest -s tests/daemon/pool/test_chaos.py
"""

import itertools
import os
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from statistics import median

import psutil
import pytest

from support.recital import Listener, copies, recital, widened
from support.server import Server, wait_until

SECONDS = float(os.environ.get("MLXD_CHAOS_SECONDS", "6"))
SEED = int(os.environ.get("MLXD_CHAOS_SEED", "0"))
CLIENTS = 32
BUDGET = 80_000_000
LONG_PROMPT, LONG_REPLY = 4500, 1500  # at about 10 kB a token
STARVED_SECONDS, STARVED_LOADS = 120, 10  # without a token, whichever is longer
SETTINGS = f'memory_budget = {BUDGET}\ndisk_cache_size = "50MB"\nhang_timeout = 2\npause_after = 3\n'
KEYS = 'api_keys = ["key"]\n'
RELOADS = ("max_queue = 100\n", "defaults.top_k = 5\n", "defaults.max_batch = 16\n", "mistake = true\n", "")
CLEAR_ERRORS = {"when it ran alone": "blamed", "its worker crashed": "crash loops", "missing": "missing"}
CLEAR_ERRORS |= {"while the model was using it": "missing"}


class Chaos:
    def __init__(self, server, config, models):
        self.server, self.config, self.models = server, config, models
        self.done = threading.Event()
        self.silences = []

    def client(self, seed):
        rng, counts = random.Random(seed), Counter()
        while not self.done.is_set():
            long = rng.random() < 0.04
            prompt, reply = (rng.randint(512, LONG_PROMPT), LONG_REPLY) if long else (512, 300)
            reply = rng.randint(1, reply) if long else rng.choice([1, 20, 100, reply])
            body, text = recital(rng.choice("abc"), reply, rng.randrange(50), prompt)
            with closing(Listener(self.server, body)) as listener:
                outcome = self.follow(listener, text, rng)
            counts.update([outcome, "of which long"] if long and outcome == "right texts" else [outcome])
        return counts

    def follow(self, listener, text, rng):
        if rng.random() < 0.1:
            time.sleep(rng.random())  # it leaves while queued, in prefill or decoding
            return "cancelled"
        leaves_at = rng.randint(1, len(text)) if rng.random() < 0.1 else float("inf")
        longest = 0.0
        while len(listener.text) < leaves_at:
            began, length = time.monotonic(), len(listener.text)
            listener.read(length + 1)
            longest = max(longest, time.monotonic() - began)
            if len(listener.text) == length:
                break
        self.silences.append(longest)
        assert text.startswith(listener.text)
        if listener.error:
            causes = [cause for words, cause in CLEAR_ERRORS.items() if words in listener.error]
            assert causes and not listener.finish, listener.error
            time.sleep(0.5)
            return f"{'ended' if listener.text else 'refused'}: {causes[0]}"
        if len(listener.text) >= leaves_at:
            return "cancelled"
        assert (listener.text, listener.finish) == (text, "length")
        return "right texts"

    def stranger(self):
        counts = Counter()
        while not self.done.wait(0.05):
            assert (
                self.server.post("/v1/completions", recital("a", 1)[0], {"Authorization": ""}).status == 401
            )
            counts["refused: no key"] += 1
        return counts

    def kill(self, rng, number=signal.SIGKILL):
        also_loading = rng.random() < 0.2

        def victims():
            models = self.server.status()["models"]
            return [card["pid"] for card in models if card["pid"] and (card["info"] or also_loading)]

        with suppress(ProcessLookupError):
            os.kill(rng.choice(wait_until(victims, 600)), number)

    def freeze(self, rng):
        self.kill(rng, signal.SIGSTOP)

    def reload(self, rng):
        extra = rng.choice(RELOADS)
        self.server.write_config(self.config + extra)
        assert self.server.post("/admin/reload").status == (400 if "mistake" in extra else 200)

    def half_save(self, rng):
        """The keys are the last line, so most of these parts are valid and have none."""
        lines = self.config.splitlines(keepends=True)
        (self.server.home / "config.toml").unlink()
        for part in (None, "", "".join(lines[: rng.randrange(len(lines))])):
            if part is not None:
                self.server.write_config(part)
            time.sleep(min(SECONDS / 20, 1.5))
        self.server.write_config(self.config)

    def vanish(self, rng):
        folder = self.models / rng.choice("abc")
        folder.rename(self.models / "away")
        time.sleep(rng.uniform(0, min(SECONDS / 6, 5)))
        (self.models / "away").rename(folder)


def slowest_load(log):
    began, seconds = {}, []
    for stamp, model, event in re.findall(r"^(\S+ \S+) INFO +(\w): (loading|ready)", log, re.M):
        if event == "loading":
            began[model] = datetime.fromisoformat(stamp)
        else:
            seconds.append((datetime.fromisoformat(stamp) - began[model]).total_seconds())
    return max(seconds)


@pytest.mark.timeout(2 * SECONDS + 300)
def test_every_request_ends_with_the_right_text_or_a_clear_error(tmp_path, echo_folders):
    rng, counts = random.Random(SEED), Counter()
    config = SETTINGS + copies(widened(echo_folders["qwen3"], tmp_path / "wide", 8), tmp_path, "abc") + KEYS
    workers, samples = set(), []
    with Server(tmp_path, config=config, api_key="key") as server, ThreadPoolExecutor(CLIENTS + 1) as pool:
        chaos, daemon = Chaos(server, config, tmp_path / "models"), psutil.Process(server.process.pid)
        faults, began = (
            [chaos.kill, chaos.reload, chaos.vanish, chaos.freeze, chaos.half_save],
            time.monotonic(),
        )
        clients = [pool.submit(chaos.client, rng.random()) for _ in range(CLIENTS)]
        clients.append(pool.submit(chaos.stranger))
        try:
            for round_, fault in enumerate(itertools.cycle(faults)):
                if round_ >= len(faults) and time.monotonic() - began > SECONDS:
                    break
                fault(rng)
                counts[fault.__name__] += 1
                time.sleep(rng.uniform(0, min(SECONDS / 10, 6)))
                if SECONDS > 60:  # or a slow machine would do nothing but load
                    wait_until(lambda: server.get("/health").json()["status"] == "ok", 600)
                workers.update(server.workers(spare=True))
                assert server.status()["memory_used"] <= BUDGET
                samples.append((time.monotonic() - began, daemon.memory_info().rss / 1e6, daemon.num_fds()))
        finally:
            chaos.done.set()
        counts += sum((future.result() for future in clients), Counter())
        wait_until(lambda: not server.status()["requests"])
        counts["worker restarts"] = server.status()["counters"]["worker_restarts"]
        counts["models paused"] = server.output().count("and pausing")
        workers.update(server.workers(spare=True))
        assert server.stop() == 0

    print(f"\nseed {SEED}, {samples[-1][0]:.0f} s: {dict(counts)}")
    print(f"longest wait for a token: {max(chaos.silences):.1f} s, median {median(chaos.silences):.1f} s")
    print(f"slowest load: {(load := slowest_load((server.home / 'logs/mlxd.log').read_text())):.0f} s")
    for seconds, megabytes, files in samples[:: max(1, len(samples) // 10)]:
        print(f"{seconds:5.0f} s  {megabytes:5.1f} MB  {files:3} open files")
    assert counts["right texts"] and counts["refused: no key"]
    assert max(chaos.silences) < max(STARVED_SECONDS, STARVED_LOADS * load)
    assert not [worker for worker in workers if worker.is_running()]
    assert not list((server.home / "sockets").iterdir())
    assert not [line for line in server.output().splitlines() if line.startswith("Traceback")]
    middle, last = samples[len(samples) // 3 : 2 * len(samples) // 3], samples[2 * len(samples) // 3 :]
    assert median(s[1] for s in last) < median(s[1] for s in middle) + 10
    assert max(s[2] for s in samples) < 2 * CLIENTS + 60
