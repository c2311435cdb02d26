"""Images with the prefix cache, the memory budget and other streams."""

import gc
import os
import random
import shutil
from unittest.mock import Mock

import mlx.core as mx
import pytest

from mlxd.protocol.commands import DiskCache
from mlxd.protocol.errors import Fault
from mlxd.protocol.generation import Chat, Generation, Image, Message, Sampling
from mlxd.worker.model.device import ON_GPU
from mlxd.worker.plan.budget import budget_for
from support import vision
from support.worker import IN_FLIGHT, Worker, raw

SOURCES = [vision.encoded(vision.sample_image(seed)) for seed in range(4)]  # all of one size
NO_MARKERS = dict.fromkeys(range(vision.FIRST_MARKER, vision.VOCABULARY), -100.0)


def question(text, *images, at=0):
    return Message("user", text, images=tuple(Image(SOURCES[number], at=at) for number in images))


def chat(*messages, max_tokens=3, seed=0, **settings):
    sampling = Sampling(seed=seed, logit_bias=NO_MARKERS)
    return Generation(Chat(messages), sampling, max_tokens=max_tokens, top_logprobs=0, **settings)


def same(ours, theirs):
    """An image may change no token of a short reply, but it changes their probabilities."""
    return all(
        a.reply == b.reply
        and all(abs(x.logprob - y.logprob) < 1e-3 for x, y in zip(a.logprobs, b.logprobs, strict=True))
        for a, b in zip(ours.choices, theirs.choices, strict=True)
    )


def slice_by_slice(worker):
    """Every step of the tower is as short as it can be."""
    images = worker.engine.executor.runner.images
    encode = images.encode
    images.encode = lambda image, seconds: encode(image, 0)


@pytest.mark.parametrize("kind", ["qwen3.5", "qwen3-vl", "gemma3"])
def test_branching_conversations_with_images_equal_cold_runs(vision_model, tmp_path, kind):
    folder, rng = vision_model(kind), random.Random(3)
    settings = {"disk_cache": DiskCache(str(tmp_path), 5_000_000)}
    worker, known, finished = Worker(folder, **settings), [()], []
    for _ in range(5):
        slice_by_slice(worker)
        requests = []
        for _ in range(rng.randint(1, 3)):
            # Few texts, so that many prompts differ only in their images.
            turn = question(rng.choice(["Why?", "Why not?"]), *rng.sample(range(4), rng.randint(0, 2)), at=3)
            earlier = rng.choice(known)
            known.append((*earlier[-2:], turn, Message("assistant", "So.")))
            requests.append(chat(*known[-1][:-1], seed=rng.randrange(99), choices=rng.randint(1, 2)))
        outcomes = [worker.submit(request) for request in requests]
        worker.step(rng.randrange(20))
        if rng.random() < 0.3:
            worker.cancel(rng.choice(outcomes))
        worker.drain()
        worker.assert_accounts_balance()
        finished += [pair for pair in zip(requests, outcomes, strict=True) if not pair[1].cancelled]
        if (event := rng.random()) < 0.3:
            worker.evict(rng.randrange(worker.ledger.cached + 1))
        elif event < 0.5:
            worker.close()
            worker = Worker(folder, **settings)
    worker.close()
    with Worker(folder, prefix_cache=False, speculation=False) as cold:
        for request, outcome in finished:
            assert same(outcome, cold.run(request))
    assert sum(outcome.usage.cached_tokens > 20 for _, outcome in finished) > 2


@pytest.mark.parametrize("kind", ["qwen3.5", "mistral3"])
def test_a_picture_is_encoded_once_and_never_taken_for_another(vision_model, tmp_path, kind):
    folder, disk = vision_model(kind), DiskCache(str(tmp_path), 10**8)
    opening = question("What is this?", 0)
    later = chat(opening, Message("assistant", "A thing."), question("Sure?"))
    with Worker(folder, disk_cache=disk) as worker:
        worker.run(chat(question("Hello")))
        assert worker.engine.executor.runner.images.encoder._tower is None
        encoder = worker.engine.executor.runner.images.encoder
        encoder.start = Mock(wraps=encoder.start)
        first = worker.run(chat(opening))
        through_the_picture = worker.service._frontend.prepare(chat(opening), 999).spans[0].end
        assert worker.run(chat(question("And its colour?", 0))).usage.cached_tokens >= through_the_picture
        worker.run(chat(question("Words come first: ", 0, at=18)))
        assert encoder.start.call_count == 1

        other = worker.run(chat(question("What is this?", 1)))
        assert other.usage.cached_tokens < 10 and not same(other, first)
        expected = worker.run(later)
    with Worker(folder, disk_cache=disk) as restarted:
        assert same(restarted.run(later), expected)
        assert not restarted.engine.executor.runner.images.encodings


def test_a_tower_whose_files_change_before_it_runs_fails_only_that_request(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("smolvlm"), tmp_path / "model")
    with Worker(folder) as worker:
        stream = worker.submit(raw([1, 2, 3], 20, Sampling(logit_bias=NO_MARKERS)))
        seeing = worker.submit(chat(question("What?", 0)))
        for path in folder.glob("*.safetensors"):
            os.utime(path, (1, 1))
        worker.drain()
        assert seeing.failed.fault == Fault.UNAVAILABLE and len(stream.tokens) == 20
        worker.assert_accounts_balance()


def test_streams_flow_while_a_picture_is_encoded(vision_model):
    with Worker(vision_model("smolvlm"), speculation=False) as worker:
        slice_by_slice(worker)
        charge = worker.scheduler._time.charge_prefill
        worker.scheduler._time.charge_prefill = lambda seconds: charge(0.6)  # as if each slice were slow
        stream = worker.submit(raw([1, 2, 3], 30_000, Sampling(logit_bias=NO_MARKERS)))
        worker.step(3)
        seeing = worker.submit(chat(question("What?", 0)))
        encode, at_each_slice = worker.engine.executor.runner.images.encode, []
        worker.engine.executor.runner.images.encode = lambda image, seconds: (
            at_each_slice.append(len(stream.tokens)) or encode(image, 0)
        )
        while not seeing.tokens:
            worker.step()
    assert len(set(at_each_slice)) == len(at_each_slice) > 10


@pytest.mark.parametrize("kind", ["qwen3-vl", "gemma4"])
def test_more_pictures_than_fit_stay_within_the_budget(vision_model, kind):
    folder = vision_model(kind)
    requests = [chat(question(f"{n}: look", n % 4, 3 - n % 4, at=2), max_tokens=8, seed=n) for n in range(3)]
    with Worker(folder, prefix_cache=False, speculation=False) as roomy:
        expected = roomy.run_staggered(requests, random.Random(0))
    del roomy
    gc.collect()
    others = mx.get_active_memory()
    with Worker(folder) as worker:
        slice_by_slice(worker)
        outcomes = [worker.submit(request) for request in requests]
        request = worker.scheduler.queue.requests[0]
        budget = budget_for(worker.footprint, request.max_length + 600) + request.images.nbytes()
        for steps in (3, 9, 14, 20, 35):  # so that images are given up at several stages
            worker.set_budget(budget)
            worker.step(steps)
            worker.set_budget(budget_for(worker.footprint, 64), ceiling=budget)
            worker.step(3)
        worker.set_budget(budget)
        worker.drain()
        stats = worker.service.stats()
        assert stats.peak_memory - others <= budget + IN_FLIGHT and stats.preemptions > 0
        worker.assert_accounts_balance()
        worker.evict()
        left = mx.get_active_memory() - others - worker.footprint.weight_bytes
        assert left < request.images.nbytes() / (10 if ON_GPU else 100)  # a GPU rounds buffers up to pages
    assert all(map(same, outcomes, expected))


def test_a_picture_that_can_never_fit_is_refused_and_text_goes_on(vision_model):
    with Worker(vision_model("gemma4")) as worker:
        worker.set_budget(budget_for(worker.footprint, 500))
        assert "Send a smaller image" in worker.run(chat(question("What?", 0))).failed.message
        assert len(worker.run(chat(question("What?"))).tokens) == 3
        assert worker.run(chat(question("What?", *[0] * 20))).failed.fault == Fault.CONTEXT_OVERFLOW


def test_the_pool_is_asked_for_a_picture_s_memory(vision_model):
    with Worker(vision_model("gemma4")) as worker:
        worker.set_budget(budget_for(worker.footprint, 500), ceiling=1 << 30)
        outcome = worker.submit(chat(question("What?", 0)))
        worker.step(3)
        stats = worker.service.stats()
        assert stats.waiting == 1 and stats.memory_wanted >= stats.memory_needed > stats.memory_budget
        worker.set_budget(stats.memory_needed, ceiling=1 << 30)
        worker.drain()
        assert len(outcome.tokens) == 3
