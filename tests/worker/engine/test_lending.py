"""A worker that gives memory back to the pool loses no work that the disk can keep."""

import random

import pytest

from mlxd.protocol.commands import DiskCache
from support.worker import Worker, random_tokens, raw

PROMPT = random_tokens(random.Random(0), 700)


@pytest.fixture(params=["full", "recurrent"])
def worker(request, tiny_model, tmp_path):
    disk_cache = DiskCache(str(tmp_path), 10**9)
    with Worker(tiny_model(request.param), disk_cache=disk_cache, speculation=False) as worker:
        yield worker


def lend_all(worker):
    info = worker.service.info
    worker.set_budget(info.weight_bytes + 1000, info.max_budget)
    worker.step(2)
    assert worker.service.stats().memory_used <= info.weight_bytes + 1000
    worker.set_budget(8 << 30)


def test_an_idle_conversation_goes_on_from_the_disk(worker):
    first = worker.run(raw(PROMPT, 5))
    lend_all(worker)
    assert worker.run(raw([*PROMPT, *first.tokens, 1, 2], 1)).usage.cached_tokens >= len(PROMPT) - 1


def test_a_paused_reply_does_not_read_its_prompt_again(worker):
    reply = worker.submit(raw(PROMPT, 40))
    while len(reply.tokens) < 5:
        worker.step()
    lend_all(worker)
    worker.drain()
    assert worker.service.stats().preemptions == 1
    assert worker.service.stats().computed_tokens < len(PROMPT) + 60
    assert reply.tokens == worker.run(raw(PROMPT, 40)).tokens
