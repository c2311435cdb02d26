"""A model with caches of its own gives the same reply from the disk, after preemption and after a crash."""

import gc
import random
import signal
from contextlib import closing

import mlx.core as mx
import pytest

from mlxd.protocol.commands import DiskCache, Load
from mlxd.worker.model import loading
from mlxd.worker.plan.budget import budget_for
from support import tiny, zoo
from support.drafts import Informed, always_draft
from support.recital import Listener
from support.server import Server
from support.worker import IN_FLIGHT, Worker, endless, random_tokens, raw


@pytest.mark.parametrize("name", ["recurrent_gemma", "qwen4_exp"])
def test_the_reply_is_the_same_after_a_restart_from_disk(tmp_path, name):
    folder, disk = zoo.build(name, tmp_path / "model"), DiskCache(str(tmp_path / "cache"), 10**9)
    request, outcomes = raw(random_tokens(random.Random(0), 70), 8, endless(seed=1)), []
    for _ in range(2):
        with Worker(folder, disk_cache=disk) as worker:
            outcomes.append(worker.run(request))
    assert (outcomes[1].tokens, outcomes[1].usage.cached_tokens) == (outcomes[0].tokens, 69)


def test_rows_that_draft_and_are_preempted_stay_the_same_and_within_the_budget(tmp_path):
    folder, rng = zoo.build("inkling2", tmp_path / "model"), random.Random(0)
    requests = [raw(random_tokens(rng, 95), 16, endless(seed=seed)) for seed in range(4)]
    with Worker(folder, prefix_cache=False, speculation=False) as roomy:
        expected = [roomy.run(request).tokens for request in requests]
    del roomy
    gc.collect()
    others = mx.get_active_memory()
    with Worker(folder, disk_cache=DiskCache(str(tmp_path / "cache"), 10**9)) as worker:
        always_draft(worker, [Informed(expected, 0.3, rng)], rng)
        outcomes = [worker.submit(request) for request in requests]
        while not all(outcome.tokens for outcome in outcomes[:3]):
            worker.step()
        worker.set_budget(budget := budget_for(worker.footprint, 130))
        worker.engine.executor.runner.reset_peak_memory()
        worker.drain()
        stats = worker.service.stats()
        worker.assert_accounts_balance()
    assert stats.preemptions and stats.peak_memory - others <= budget + IN_FLIGHT
    assert [outcome.tokens for outcome in outcomes] == expected
    assert sum(outcome.usage.accepted_drafts for outcome in outcomes)


def test_the_snapshots_of_past_turns_are_evicted_before_another_conversation(tiny_model):
    rng = random.Random(0)
    quiet, talkative = random_tokens(rng, 40), random_tokens(rng, 60)
    with Worker(tiny_model("opaque"), speculation=False) as worker:
        worker.run(raw(quiet, 1))
        size = worker.ledger.cached
        for _ in range(3):
            worker.run(raw(talkative := talkative + random_tokens(rng, 30), 1))
        worker.evict(worker.ledger.cached - size)
        for prompt in (quiet, talkative):
            assert worker.run(raw(prompt, 1)).usage.cached_tokens == len(prompt) - 1


@pytest.mark.parametrize(
    ("new", "lost"),
    [
        ("cache.extra = {1}", "cached prefixes"),  # JSON has no sets
        ("self.passes = getattr(self, 'passes', 0) + 1; x = x * self.passes", "drafts"),  # outside the cache
    ],
)
def test_a_cache_that_does_not_come_back_is_not_saved_or_rewound(tiny_model, edit_mlx_lm, new, lost):
    folder, line = tiny_model("opaque"), "y = self.linear_y(x)"
    edit_mlx_lm(line, f"{new}; {line}", "recurrent_gemma")
    model = loading.load(Load(str(folder)))
    assert (model.spec.can_save, model.spec.can_rewind) == (False, lost != "drafts")
    assert any(warning.startswith(f"it runs without {lost}: ") for warning in model.warnings)


def test_a_killed_worker_resumes_its_reply_and_the_commands_say_what_the_model_lacks(tmp_path):
    letters = dict.fromkeys(range(90, tiny.VOCABULARY), -100)
    body = {"model": "own", "prompt": [5] * 60, "max_tokens": 300, "seed": 1, "logit_bias": letters}
    tiny.build("opaque", tmp_path / "mlxd/models/own")
    lack = "it runs without shared passes, and drafts from a network: it does not take zeros"
    with Server(tmp_path, config='model_folders = ["models"]') as server:
        expected = server.post("/v1/completions", body).json()["choices"][0]["text"]
        (worker,) = server.workers()
        with closing(Listener(server, body)) as listener:
            listener.read(5)
            worker.send_signal(signal.SIGKILL)
            assert (listener.read(), listener.finish) == (expected, "length")
        assert lack in server.run("show", "own").stdout
    assert lack in server.run("show", "own").stdout
    assert server.run("doctor").stdout.count(f"own: {lack}") == 1
