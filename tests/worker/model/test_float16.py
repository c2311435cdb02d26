"""`dtype = "float16"`: the same reply within rounding, or an error that harms no other request."""

import io
import random
from collections import defaultdict
from functools import partial

import mlx.core as mx
import pytest
from msgspec.structs import replace

from mlxd.protocol.commands import Load
from mlxd.protocol.generation import Chat, Generation, Image, Message
from mlxd.worker.model import device, loading
from mlxd.worker.plan.ops import Forward, Sample, Segment
from support import adapters, drafters, tiny, vision
from support.drafts import Informed, always_draft, draft_at_depth
from support.worker import Worker, endless, join, raw

HUGE = 250  # the token whose embedding float16 cannot hold


def rewrite(folder, change=lambda name, weight: weight):
    weights = mx.load(str(folder / "model.safetensors"))
    weights = {name: change(name, weight) for name, weight in weights.items()}
    weights = {name: w.astype(mx.bfloat16) if w.dtype == mx.float32 else w for name, w in weights.items()}
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def with_huge_token(name, weight, token=HUGE):
    if name.endswith("embed_tokens.weight"):
        weight[token] = 1e6 * weight[token]
    return weight


def ask(tokens, count):
    sampling = endless(temperature=0)
    sampling.logit_bias[HUGE] = -100.0
    return raw(tokens, count, sampling, top_logprobs=3)


def prompt(seed, length):
    return random.Random(seed).choices(range(HUGE), k=length)


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_it_gives_the_reply_of_bfloat16_and_shares_no_cache_or_check(tmp_path, kind):
    folder, checks = rewrite(tiny.build(kind, tmp_path / "model", bits=8)), tmp_path / "checks"
    drafter, replies, identities = drafters.dflash2(folder, tmp_path / "drafter"), [], set()
    for dtype, expected in (("auto", mx.bfloat16), ("float16", mx.float16)):
        with Worker(folder, dtype=dtype, checks_folder=str(checks), draft_folder=str(drafter)) as worker:
            model = worker.service.model
            assert model.network.cache_template[0].arrays()[0].dtype == expected
            assert mx.float16 not in device.weight_dtypes(model.drafters[0].module)
            replies.append(worker.run(ask(prompt(0, 20), 4)))
            identities.add(model.identity)
    assert len(identities) == len(list(checks.iterdir())) == 2
    usual, cast = replies
    assert cast.tokens[0] == usual.tokens[0]
    for ours, theirs in zip(cast.logprobs, usual.logprobs, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=0.15)
        if ours.token != theirs.token:  # a near-tie fell the other way
            assert dict(theirs.top)[ours.token] == pytest.approx(theirs.logprob, abs=0.15)
            break


@pytest.mark.parametrize(
    ("kind", "after", "kv_bits"),
    [
        ("full", 1, None),
        ("recurrent", 1, None),
        ("full", 600, None),
        ("full", 600, 8),
        ("shared-window", 40, None),
    ],
)
def test_an_overflow_is_an_error_and_spoils_no_cached_prefix(tmp_path, kind, after, kv_bits):
    folder, shared = rewrite(tiny.build(kind, tmp_path), with_huge_token), prompt(1, 100)
    with Worker(folder, dtype="float16", kv_bits=kv_bits) as worker:
        bad, beside = worker.submit(ask([*shared, HUGE, *prompt(2, after)], 5)), worker.run(ask([1, 2], 5))
        assert "float16 overflows" in bad.failed.message and not bad.choices[0].tokens
        later = worker.run(ask([*shared, 3], 5))
        assert len(beside.tokens) == len(later.tokens) == 5


def test_a_row_that_overflowed_while_decoding_does_not_harm_the_next_in_its_place(tmp_path):
    folder = rewrite(tiny.build("full", tmp_path), with_huge_token)
    with Worker(folder, dtype="float16", speculation=False) as worker:
        others = [worker.submit(ask(prompt(3, 30), 40))]
        bad = worker.submit(ask(prompt(4, 28), 40))
        others.append(worker.submit(ask(prompt(5, 5), 40)))
        worker.step(8)
        worker.scheduler.queue.requests[bad.id].params.logit_bias[HUGE] = 100.0
        worker.drain()
    assert "float16 overflows" in bad.failed.message and bad.choices[0].tokens[-1] == HUGE
    assert [len(each.tokens) for each in others] == [40, 40]


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_rows_of_unlike_width_are_not_padded_with_a_token_that_overflows(tmp_path, kind):
    folder, rng = rewrite(tiny.build(kind, tmp_path), partial(with_huge_token, token=0)), random.Random(0)
    requests = [ask([5] * length, 12) for length in (3, 9, 20)]
    for request in requests:
        request.sampling.logit_bias[0] = -100.0
    with Worker(folder, dtype="float16") as worker:
        network = worker.service.model.network
        join(batches := [network.scratch_cache(0) for _ in range(2)])
        assert mx.isfinite(network.prefill([[1, 2, 3], [4]], batches[0].stacks[0])).all()
        always_draft(worker, [Informed(defaultdict(list), 0, rng)], rng)
        outcomes = [worker.submit(request) for request in requests]
        worker.drain()
    assert [len(each.tokens) for each in outcomes] == [12] * 3
    assert sum(each.usage.drafted_tokens for each in outcomes)


@pytest.mark.parametrize("kind", ["full", "recurrent", "opaque"])
def test_a_rejected_draft_that_overflows_changes_no_reply(tmp_path, kind):
    folder = rewrite(tiny.build(kind, tmp_path), with_huge_token)
    requests = [ask(prompt(seed, 30), 6) for seed in range(2)]
    with Worker(folder, dtype="float16") as worker:
        expected = [worker.run(replace(request, speculate=False)).tokens for request in requests]
        wrong = Informed(defaultdict(lambda: [HUGE] * 6), 0, random.Random(0))
        draft_at_depth(worker, wrong, 1, lambda row: row.request.speculate)
        outcomes = [worker.submit(request) for request in requests]
        worker.drain()
        assert [each.tokens for each in outcomes] == expected
        assert worker.service.stats().preemptions == 2
        worker.assert_accounts_balance()


def test_a_true_overflow_beside_a_row_that_drafts_is_tried_again_only_once(tmp_path):
    folder, cached = rewrite(tiny.build("full", tmp_path), with_huge_token), prompt(0, 30)
    with Worker(folder, dtype="float16") as worker:
        worker.run(ask([*cached, 1], 1))
        drafter = Informed(defaultdict(list), 0, random.Random(0))
        draft_at_depth(worker, drafter, 1, lambda row: row.request.speculate)
        beside = worker.submit(ask([1], 10))
        bad = worker.run(ask([*cached, HUGE], 10))
        assert "float16 overflows" in bad.failed.message and len(beside.tokens) == 10
        assert worker.service.stats().preemptions == 1


def test_a_chunk_still_skips_the_layers_that_share_keys(tmp_path, monkeypatch):
    graph, evaluate = io.StringIO(), mx.eval
    with Worker(rewrite(tiny.build("shared-window", tmp_path)), dtype="float16") as worker:
        runner, cache = worker.engine.executor.runner, worker.service.model.network.scratch_cache(0)
        runner.caches[0] = cache
        # The form that a Mac starts with, which has one softmax.
        monkeypatch.setattr("mlxd.worker.model.attention.timings.ON_METAL", True)
        monkeypatch.setattr(mx, "async_eval", lambda arrays: None)
        monkeypatch.setattr(mx, "eval", lambda arrays: (mx.export_to_dot(graph, arrays), evaluate(arrays)))
        runner.execute([Forward(0, [Segment(0, 0, [1, 2, 3])]), Sample(0, [], [])])
        monkeypatch.undo()
        del runner.caches[0]
    assert graph.getvalue().count("Softmax") == 1  # the second layer's keys need only the first's attention


def test_an_adapter_on_a_quantized_model_works_and_one_that_overflows_is_refused_alone(tmp_path):
    folder = rewrite(tiny.build("full", tmp_path / "model", bits=4))
    mild, wild = (adapters.train(folder, tmp_path / str(each), spread=each) for each in (0.1, 300))
    outcomes = {}
    for dtype in ("auto", "float16"):
        with Worker(folder, dtype=dtype, adapters=adapters.listed(mild, wild)) as worker:
            requests = (replace(ask(prompt(1, 20), 1), adapter=each) for each in (None, str(mild), str(wild)))
            outcomes[dtype] = worker.run_staggered(requests, random.Random(0))
    assert "float16 overflows" in outcomes["float16"][2].failed.message
    usual, cast = ([each.logprobs[0].logprob for each in own[:2]] for own in outcomes.values())
    assert cast == pytest.approx(usual, abs=0.15) and cast[0] != pytest.approx(cast[1], abs=0.15)


def test_an_overflow_in_a_tower_is_an_error(tmp_path):
    folder = vision.build("qwen3-vl", tmp_path)
    rewrite(folder, lambda name, weight: weight * 1e7 if "patch_embed" in name else weight)
    message = Message("user", "Why?", images=(Image(vision.encoded(vision.sample_image(0))),))
    with Worker(folder, dtype="float16") as worker:
        assert "float16 overflows" in worker.run(Generation(Chat((message,)), max_tokens=2)).failed.message
        assert worker.run(Generation(Chat((Message("user", "Why?"),)), max_tokens=2)).tokens


def test_gemma_3_keeps_its_own_type(tmp_path):
    model = loading.load(Load(str(rewrite(vision.build("gemma3", tmp_path))), dtype="float16"))
    assert mx.float16 not in device.weight_dtypes(model.network.module)
