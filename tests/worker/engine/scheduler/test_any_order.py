"""Requests and mishaps in random order. The simulated runner checks every plan, token and byte."""

import random
from array import array
from dataclasses import replace

import pytest

from mlxd.worker.engine.sequence import PREFETCH_ID
from mlxd.worker.plan.budget import budget_for
from mlxd.worker.plan.images import PromptImages
from mlxd.worker.plan.spans import ImageSpan, Layout, PreparedImage
from mlxd.worker.plan.spec import DrafterSpec, Pressure
from simulation.mac import Mac, PlainReply
from simulation.models import MODELS
from simulation.runner import IMAGE_COST, VOCABULARY
from simulation.scenarios import MTP

DRAFTERS = [None, MTP, replace(MTP, has_cache=True), DrafterSpec("block", 0.2, block=True, max_depth=7)]
MASKS = [memoryview(bytes([bits]) * (VOCABULARY // 8 + 1)) for bits in (0x7F, 0xF5)]
IMAGE_TOKEN = VOCABULARY


class GrammarReply(PlainReply):
    """Its mask depends on the last token, and some tokens end it."""

    last = 0

    def allowed(self):
        return MASKS[self.last % 2]

    def push(self, token, confidence):
        self.last, self.finish = token, None if token % 41 else "stop"
        return []


class FaultyReply(PlainReply):
    def push(self, token, confidence):
        if not token % 13:
            raise RuntimeError("the parser broke")
        return []


def with_images(rng, prompt):
    """Images lie at fixed places, so that prompts share some and differ in others."""
    prompt, spans = list(prompt), []
    for start, length in ((0, 40), (40, 300), (600, 64)):
        if start + length < len(prompt) and rng.random() < 0.7:
            digest = bytes([length % 256, rng.randrange(2)])
            spans.append(ImageSpan(digest, Layout(1, 8, 8, "", length, two_way=length == 64), (start,)))
            prompt[start : start + length] = [IMAGE_TOKEN] * length
    images = {span.digest: PreparedImage(span.digest, span.layout, "", False) for span in spans}
    return prompt, PromptImages(tuple(spans), images, dict.fromkeys(images, IMAGE_COST))


def run_at_random(seed, lacks=()):
    rng = random.Random(seed)
    model = rng.choice(list(MODELS.values()))
    footprint, has_images = model.spec().footprint, rng.random() < 0.3
    least = budget_for(footprint, 2000) + has_images * (sum(IMAGE_COST) + footprint.pass_bytes(1, 64, 700))
    most = least + rng.choice([0, 1, 3, 9]) * (least - footprint.weight_bytes)
    mac = Mac(
        model,
        budget=most,
        drafter=rng.choice(DRAFTERS),
        noise=rng.choice([0.02, 0.3]),
        seed=seed,
        lacks=[
            name
            for name in ("can_batch", "can_group", "can_undo", "can_rewind", "can_select", "can_save")
            if rng.random() < 0.08 or name in lacks
        ],
        max_batch=rng.choice([1, 3, 8, 32]),
    )
    mac.runner.disk_bytes_per_second = rng.choice([2e9, 2e7])
    scheduler, ledger, texts = mac.scheduler, mac.scheduler.cache.ledger, [mac.text(900)]
    for _ in range(50):
        base = rng.choice(texts)
        prompt = base[: rng.choice([len(base), rng.randrange(len(base))])]
        prompt, images = (prompt + mac.text(rng.choice([1, 30, 400])))[:1700], PromptImages()
        if has_images and rng.random() < 0.5:
            prompt, images = with_images(rng, prompt)
        client = mac.submit(
            prompt,
            rng.choice([1, 5, 150]),
            choices=rng.choice([1, 1, 4]),
            new_reply=rng.choice([PlainReply, PlainReply, GrammarReply, GrammarReply, FaultyReply]),
            boundaries=sorted(rng.randint(1, len(prompt)) for _ in range(rng.randrange(3))),
            images=images,
        )
        request = scheduler.queue.requests[client.id]
        for _ in range(rng.choice([0, 1, 5, 60])):
            mac.step()
            assert mac.runner.used <= mac.runner.budget
            scheduler.queue.memory_demand()
        texts.append(client.prompt + client.tokens[0])
        if (event := rng.random()) < 0.15:
            mac.cancel(rng.choice(mac.clients[-4:]))
        elif event < 0.25:
            mac.pressure = rng.choice([*Pressure, Pressure.NORMAL, Pressure.NORMAL])
        elif event < 0.35:
            mac.set_budget(rng.randint(least, most))
        elif event < 0.4:
            for key in rng.sample(list(mac.runner.disk), len(mac.runner.disk) // 3):
                del mac.runner.disk[key]
        elif event < 0.45:
            mac.runner.stall = rng.choice([2, 400])
        elif event < 0.55:
            mac.drain()
            texts.append(prompt + mac.text(100))
            scheduler.add(replace(request, id=PREFETCH_ID, prompt=array("I", texts[-1])))
            for _ in range(rng.randrange(4)):
                mac.step()
    mac.drain()
    for client in mac.clients:
        assert client.ended and (not client.failed or client.new_reply is FaultyReply)
        assert all(tokens == client.right_tokens(choice) for choice, tokens in enumerate(client.tokens))
    assert (ledger.live, ledger.pinned, ledger.used) == (0, 0, mac.runner.used)
    assert not scheduler.queue.requests and not ledger.pins


@pytest.mark.parametrize("seed", range(24))
def test_any_load_gets_the_right_replies_within_the_budget(seed, monkeypatch):
    if seed % 2:  # so that groups often split and join
        monkeypatch.setattr("mlxd.worker.engine.cache_manager.groups._MOST_PADDING", 40)
    run_at_random(seed)


@pytest.mark.parametrize("seed", range(3))
def test_so_does_any_load_on_a_model_that_carries_its_drafts(seed):
    run_at_random(seed, lacks=["can_undo"])
