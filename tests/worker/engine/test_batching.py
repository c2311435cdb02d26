import random

import pytest
from msgspec.msgpack import decode, encode

from mlxd.protocol.errors import Fault
from mlxd.protocol.generation import Sampling, Sent
from mlxd.worker.plan.ops import Forward, Plan
from support import tiny
from support.worker import Worker, endless, random_tokens, raw


@pytest.mark.parametrize(
    ("kind", "bits"), [*((kind, None) for kind in tiny.KINDS), ("full", 4), ("recurrent", 8)]
)
def test_greedy_replies_equal_the_plain_loop_alone_and_in_a_staggered_batch(tiny_model, kind, bits):
    folder, rng = tiny_model(kind, bits=bits), random.Random(1)
    prompts = [random_tokens(rng, length) for length in (1, 2, 9, 30, 222, 17)]
    expected = tiny.plain_greedy(folder, prompts, 20)
    limits = [20, 5, 17, 9, 20, 13]
    with Worker(folder, prefix_cache=False) as worker:
        assert worker.service.model.network.opaque == (kind == "opaque")
        assert worker.service.model.spec.can_group == (kind not in ("opaque", "latent"))
        alone = worker.run(raw(prompts[3], 20))
        batched = worker.run_staggered([raw(*each) for each in zip(prompts, limits, strict=True)], rng)
    for outcome, reply, limit in [(alone, expected[3], 20), *zip(batched, expected, limits, strict=True)]:
        assert outcome.tokens == reply[:limit]


@pytest.mark.parametrize(
    ("kind", "mtp"), [("full", False), ("shared-window", False), ("sinks", False), ("recurrent", True)]
)
def test_prompts_that_share_a_padded_pass_get_the_replies_that_they_get_alone(tiny_model, kind, mtp):
    folder, rng = tiny_model(kind, mtp=mtp), random.Random(6)
    shared = random_tokens(rng, 60)
    prompts = [
        shared[:start] + random_tokens(rng, length) for start, length in [(60, 9), (0, 31), (60, 40), (0, 3)]
    ]
    with Worker(folder) as worker:
        worker.run(raw([*shared, 0], 1))
        worker.scheduler.costs.seconds = lambda shape: 0.01  # as on a device where tokens are nearly free
        plans, execute = [], worker.engine.executor.runner.execute
        worker.engine.executor.runner.execute = lambda plan: (
            plans.append(plan) or execute(decode(encode(plan), type=Plan))
        )
        outcomes = [worker.submit(raw(prompt, 12)) for prompt in prompts]
        worker.drain()
        again = worker.run(raw(prompts[2] + outcomes[2].tokens[:4], 8))
    widths = [
        {len(each.tokens) for each in op.segments} for plan in plans for op in plan if type(op) is Forward
    ]
    assert len(widths[0]) == 4
    assert [outcome.tokens for outcome in outcomes] == tiny.plain_greedy(folder, prompts, 12)
    assert again.tokens == outcomes[2].tokens[4:] and again.usage.cached_tokens >= 99


def test_a_window_stays_right_through_compactions_and_wide_chunks(tiny_model):
    folder, rng = tiny_model("window"), random.Random(2)
    prompts = [random_tokens(rng, length) for length in (5, 700)]
    with Worker(folder) as worker:
        outcomes = worker.run_staggered([raw(prompt, 150) for prompt in prompts], rng)
    assert [outcome.tokens for outcome in outcomes] == tiny.plain_greedy(folder, prompts, 150)


@pytest.mark.parametrize("kind", ["full", "shared-window", "recurrent"])
def test_rows_of_unlike_length_share_passes_and_take_only_their_own_memory(tiny_model, kind):
    folder, rng = tiny_model(kind), random.Random(7)
    prompts = [random_tokens(rng, length) for length in (900, 5, 30, 9)]
    with Worker(folder, prefix_cache=False) as worker:
        outcomes = [worker.submit(raw(prompt, 30)) for prompt in prompts]
        while min(len(outcome.tokens) for outcome in outcomes) < 4:
            worker.step()
        (cache,) = worker.engine.executor.runner.caches.values()
        held = sum(array.nbytes for array in cache.arrays())
        assert (
            held
            <= worker.ledger.live
            == worker.footprint.row_bytes(1024) + 4 * worker.footprint.row_bytes(128)
        )
        worker.drain()
    assert [outcome.tokens for outcome in outcomes] == tiny.plain_greedy(folder, prompts, 30)


def test_each_request_keeps_its_own_settings_and_seed_in_any_batch(tiny_model):
    rng = random.Random(3)
    settings = [
        {"temperature": 0},
        {"temperature": 1.0},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.3, "top_p": 0.8},
        {"temperature": 1.0, "min_p": 0.2, "frequency_penalty": 1.0},
        {"temperature": 0, "repetition_penalty": 1.5},
    ]
    requests = [raw([1, 2, 3], 30, endless(seed=seed, **each)) for seed, each in enumerate(settings)]
    with Worker(tiny_model("full")) as worker:
        alone = [worker.run(request).tokens for request in requests]
        together = [outcome.tokens for outcome in worker.run_staggered(requests, rng)]
    assert together == alone
    assert len({tuple(tokens) for tokens in alone}) == len(settings)


def test_choices_are_independent_and_repeatable(tiny_model):
    with Worker(tiny_model("full")) as worker:
        first, again = (worker.run(raw([1, 2], 20, endless(seed=5), choices=3)) for _ in range(2))
    replies = [choice.tokens for choice in first.choices]
    assert replies == [choice.tokens for choice in again.choices]
    assert len({tuple(reply) for reply in replies}) == 3


def test_a_resumed_reply_sends_only_the_rest(tiny_model):
    sampling = endless(seed=9, presence_penalty=0.5)
    with Worker(tiny_model("recurrent"), prefix_cache=False) as worker:
        whole = worker.run(raw([4, 5], 30, sampling))
        rest = worker.run(raw([4, 5], 30, sampling, resume=(Sent(whole.tokens[:11]),)))
        nothing = worker.run(raw([4, 5], 30, sampling, resume=(Sent(whole.tokens),)))
    assert (rest.tokens, rest.usage.completion_tokens) == (whole.tokens[11:], 30)
    assert (nothing.tokens, nothing.finished.reason) == ([], "length")


@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_cancel_frees_the_slot_within_a_step(tiny_model, stage):
    prompt = random_tokens(random.Random(4), 30_000 if stage == "prefill" else 5)
    with Worker(tiny_model("full"), max_batch=2) as worker:
        others = [worker.submit(raw([1], 10_000, endless())) for _ in range(2 if stage == "queued" else 1)]
        worker.step(2)
        leaving = worker.submit(raw(prompt, 1000, endless()))
        worker.step(3)
        reached = {
            "queued": worker.scheduler.queue.num_waiting,
            "prefill": leaving.progress and not leaving.tokens,
        }
        assert reached.get(stage, leaving.tokens)
        worker.cancel(leaving)
        worker.step(2)  # one of them may finish a pass that had been started ahead
        assert {each.request.id for each in worker.scheduler.cache.sequences} == {o.id for o in others}
        assert not worker.scheduler.queue.num_waiting


def test_streams_flow_and_short_prompts_pass_while_a_long_one_is_read(tiny_model):
    with Worker(tiny_model("full"), speculation=False) as worker:
        sizer = worker.scheduler._prefill._sizer
        by_time = sizer.width
        sizer.width = lambda *limits: min(256, by_time(*limits))  # or a fast device reads it all at once
        stream = worker.submit(raw([1], 10_000, endless()))
        worker.step(2)
        long = worker.submit(raw(random_tokens(random.Random(5), 30_000), 1))
        worker.step()
        short, before = worker.submit(raw([7, 8, 9], 2, endless())), len(stream.tokens)
        while len(stream.tokens) < before + 3:
            worker.step()
        assert short.ended and not long.ended


def test_a_reply_may_fill_the_context_and_a_prompt_may_not(tiny_model):
    with Worker(tiny_model("full"), context=50) as worker:
        for limit in (None, 1000):
            outcome = worker.run(raw([1] * 20, limit, endless()))
            assert (len(outcome.tokens), outcome.finished.reason) == (30, "length")
        assert worker.run(raw([1] * 50, 1)).failed.fault == Fault.CONTEXT_OVERFLOW
        assert "logit_bias" in worker.run(raw([1], 1, Sampling(logit_bias={10**6: 1.0}))).failed.message
