"""Reading ahead on simulated Macs, whose runner checks every cached token and every byte."""

import random
from array import array
from dataclasses import replace

import pytest

from mlxd.worker.engine.sequence import PREFETCH_ID
from simulation.mac import Mac
from simulation.models import MODELS
from simulation.scenarios import MTP, on_curve


def start_reading(mac, earlier, prompt):
    """As the next turn of a client's request."""
    mac.scheduler.add(replace(earlier, id=PREFETCH_ID, prompt=array("I", prompt)))


def ask(mac, prompt, tokens):
    client = mac.submit(prompt, tokens)
    request = mac.scheduler.queue.requests[client.id]
    mac.run_until(lambda: client.ended)
    assert client.tokens[0] == client.right_tokens(0)
    return client, request


@pytest.mark.parametrize("curve", ["experts", "dense", "latent"])
def test_chunks_are_short_and_the_next_turn_is_quick(curve):
    waits = []
    for reads_ahead in (True, False):
        mac = Mac(on_curve(curve)).warm_up()
        _, request = ask(mac, prompt := mac.text(3000), 600)
        mac.drain()
        rewritten = prompt[:-5] + mac.text(600)
        if reads_ahead:
            start_reading(mac, request, rewritten)
        while mac.scheduler.busy:
            before = mac.runner.now
            mac.step()
            assert mac.runner.now - before < 0.5
        waits.append(ask(mac, rewritten + mac.text(20), 1)[0].seconds)
    assert waits[1] > 3 * waits[0]


def test_a_slow_mac_has_read_a_reply_by_the_time_its_user_answers():
    mac = Mac(on_curve("small"))  # it has timed only this one turn
    _, request = ask(mac, prompt := mac.text(120), 200)
    mac.drain()
    start_reading(mac, request, rewritten := prompt[:-5] + mac.text(205))
    began = mac.runner.now
    while mac.scheduler.busy:
        before = mac.runner.now
        mac.step()
        assert mac.runner.now - before < 0.6  # planned at 0.4 s, from few timings
    assert mac.runner.now - began < 3
    assert ask(mac, rewritten + mac.text(10), 1)[0].usages[0].cached_tokens == len(rewritten) - 1


@pytest.mark.parametrize("name", MODELS)
def test_interrupted_at_random_in_little_memory(name):
    rng, model = random.Random(name), MODELS[name]
    footprint = model.spec().footprint
    budget = footprint.weight_bytes + 6 * footprint.row_bytes(3000) + footprint.pass_bytes(1, 256, 3000)
    mac = Mac(model, budget=budget, drafter=MTP).warm_up()
    chats, cached = [mac.text(rng.randrange(30, 900)) for _ in range(3)], 0
    for _ in range(15):
        chat = rng.choice(chats)
        client, request = ask(mac, chat, rng.randrange(1, 30))
        cached += client.usages[0].cached_tokens
        mac.drain()
        chat[-5:] = mac.text(rng.randrange(20, 200))
        start_reading(mac, request, chat)
        for _ in range(rng.randrange(5)):
            mac.step()
            assert not mac.scheduler.queue.running
        chat += mac.text(10)
    mac.drain()
    assert cached and not mac.scheduler.cache.ledger.live and not mac.scheduler.cache.ledger.pinned
