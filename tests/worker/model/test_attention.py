"""Every form of attention gives one result, and the timings choose among them."""

import random
from dataclasses import replace

import mlx.core as mx
import pytest

from mlxd.worker.model.attention import timings
from mlxd.worker.model.attention.entry import describe
from mlxd.worker.model.attention.forms import FORMS, Call, forms_for
from mlxd.worker.model.attention.samples import Sample, shortened
from mlxd.worker.model.kv.attention import FullAttention, QuantizedAttention, SlidingAttention
from mlxd.worker.model.kv.layer import Pass, Source
from mlxd.worker.plan.budget import budget_for
from mlxd.worker.plan.footprint import MIN_CHUNK
from support.worker import Worker, raw


def random_call(rng):
    """A call as a model makes it, on a real layer cache of rows that may differ in length."""
    key_heads, width, kind = rng.choice([1, 2]), rng.choice([1, 2, 5, 11, 30, 40]), rng.randrange(4)
    lengths = [rng.randrange(40) for _ in range(rng.randint(1, 3))]
    lengths = lengths[:1] * len(lengths) if rng.random() < 0.3 else lengths
    like = [mx.zeros((1, key_heads, 1, 32))] * 2
    layer = [
        FullAttention(like),
        FullAttention(like),
        SlidingAttention(like, 7),
        QuantizedAttention(like, 8),
    ][kind]
    sources = [Source(layer.blank(), 0, length) for length in lengths]
    for own, _, length in sources:
        own.restore([], [], 0, 128)
        own.open(Pass([0], length + 1)).update_and_fetch(*mx.random.normal((2, 1, key_heads, length + 1, 32)))
    layer.take(sources, len(lengths), 128)
    mask = layer.open(Pass(lengths, width)).make_mask(width, return_array=kind == 1)
    if kind == 1 and mask is not None:  # a model's own, as latent attention adds to its scores
        mask = mx.where(mask, mx.random.normal(mask.shape), -1e9)
    keys, values = layer.update_and_fetch(*mx.random.normal((2, len(lengths), key_heads, width, 32)))
    heads = key_heads * rng.choice([1, 3, 8])
    sinks = mx.random.normal((heads,)) if kind != 3 and rng.random() < 0.5 else None
    return describe(
        Call(mx.random.normal((len(lengths), heads, width, 32)), keys, values, 0.2, mask, sinks), layer
    )


def test_every_form_gives_the_result_of_the_fused_kernel_on_any_call():
    rng, used = random.Random(0), set()
    for _ in range(150):
        call = random_call(rng)
        sample = Sample.of(call).call()
        assert forms_for(sample) == forms_for(call)
        for each in (call, shortened(rng.choice([call, sample]), rng.randint(0, 13))):
            expected = FORMS["fused"](each)
            for name in forms_for(each):
                assert mx.allclose(
                    FORMS[name](each), expected, atol=1e-2 if mx.default_device() == mx.gpu else 1e-4
                ), name
                used.add(name)
    assert used == set(FORMS)


def test_a_copy_of_quantized_keys_shortens_no_context(tiny_model):
    with Worker(tiny_model("full"), kv_bits=4) as worker:
        footprint = worker.footprint
    without = replace(footprint, dequantized_bytes=0, score_bytes=footprint.narrow_score_bytes)
    assert footprint.dequantized_bytes and budget_for(footprint, 100_000) == budget_for(without, 100_000)
    keys = mx.quantize(mx.zeros((1, 1, 99, 64)))
    call = Call(mx.zeros((1, 2, MIN_CHUNK, 64)), keys, keys, 1.0, "causal", quantization={"bits": 4})
    assert "dequantized" not in forms_for(call)


@pytest.mark.parametrize(("fault", "chosen"), [(None, "product"), ("wrong", "fused"), ("raises", "fused")])
def test_the_fastest_form_is_chosen_unless_it_is_faulty(monkeypatch, clock, fault, chosen):
    product, fused = FORMS["product"], FORMS["fused"]
    faulty = {None: product, "wrong": lambda call: 2 * product(call), "raises": lambda call: 1 / 0}
    monkeypatch.setitem(FORMS, "product", faulty[fault])
    monkeypatch.setitem(FORMS, "fused", lambda call: clock.sleep(0.02) or fused(call))
    call = Call(mx.random.normal((1, 2, 1, 32)), *mx.random.normal((2, 1, 1, 50, 32)), 0.2, None)
    table = timings.Timings()
    table.choose(call, forms_for(call))
    table.time_next(free_bytes=1000)
    assert not table.report
    table.choose(call, forms_for(call))
    for _ in forms_for(call):
        assert not table.seconds
        table.time_next(free_bytes=1 << 20)
    assert table.choose(call, forms_for(call)) == chosen and not table.untimed


def test_a_form_that_is_far_behind_for_two_kinds_is_not_run_for_a_third(monkeypatch):
    def call(length):
        return Call(mx.zeros((1, 2, 2, 32)), *mx.zeros((2, 1, 1, length, 32)), 0.2, "causal")

    forms, runs = forms_for(call(50)), []
    monkeypatch.setitem(FORMS, "fused", lambda call, fused=FORMS["fused"]: runs.append(1) or fused(call))
    known = [(timings._case(call(n), forms), {"product": 1e-4, "fused": 0.05}) for n in (1000, 4000)]
    for count in (1, 2):
        runs.clear()
        table = timings.Timings(known[:count])
        table.choose(call(50), forms)
        while table.untimed:
            table.time_next(free_bytes=1 << 20)
        assert bool(runs) == (count == 1)
    assert table.choose(call(50), forms) == "product"


def test_only_an_idle_worker_times_attention_and_a_later_load_remembers(tiny_model, tmp_path, clock):
    with Worker(tiny_model("full"), checks_folder=str(tmp_path)) as worker:
        first = worker.run(raw([1, 2, 3], 6))
        worker.run(raw([4, 5, 6], 6))
        worker.step(3)
        assert not any(worker.service.stats().attention.values())
        clock.sleep(2)
        while not all(worker.service.stats().attention.values()):
            worker.step()
        timed = worker.service.stats().attention
        assert worker.run(raw([1, 2, 3], 6)).tokens == first.tokens
    assert all({"fused", "product"} <= set(forms) for forms in timed.values()) and timed
    with Worker(tiny_model("full"), checks_folder=str(tmp_path)) as worker:
        assert worker.service.stats().attention == timed
