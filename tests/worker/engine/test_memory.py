import gc
import random

import mlx.core as mx
import pytest

from mlxd.protocol.commands import DiskCache, SetBudget
from mlxd.protocol.errors import Fault
from mlxd.worker.plan.budget import budget_for, least_workspace
from mlxd.worker.plan.spec import Pressure
from support.worker import IN_FLIGHT, Worker, endless, random_tokens, raw


def budget_for_rows(worker, rows, capacity):
    footprint = worker.footprint
    workspace = least_workspace(footprint, int(rows), capacity)
    return footprint.weight_bytes + int(rows * footprint.row_bytes(capacity)) + workspace


def load(rng, count):
    return [
        raw(random_tokens(rng, rng.choice([10, 95, 225])), 12, endless(seed=seed)) for seed in range(count)
    ]


@pytest.mark.parametrize(("kind", "options"), [("full", {}), ("window", {}), ("recurrent", {"mtp": True})])
def test_ten_times_the_load_that_fits_stays_within_the_budget(tiny_model, tmp_path, kind, options):
    folder, requests = tiny_model(kind, **options), load(random.Random(0), 30)
    with Worker(folder, prefix_cache=False, speculation=False) as roomy:
        expected = [outcome.tokens for outcome in roomy.run_staggered(requests, random.Random(0))]
    del roomy
    gc.collect()
    others = mx.get_active_memory()
    with Worker(folder, disk_cache=DiskCache(str(tmp_path), 10**9)) as worker:
        budget = budget_for_rows(worker, 3.2, 256)  # three rows, at first
        worker.set_budget(budget)
        outcomes = [worker.submit(request) for request in requests]
        worker.drain()
        assert worker.service.stats().peak_memory - others <= budget + IN_FLIGHT
        assert worker.service.stats().preemptions > 0
        worker.assert_accounts_balance()
    assert [outcome.tokens for outcome in outcomes] == expected


def test_pressure_from_other_programs_evicts_and_then_preempts(tiny_model):
    requests = load(random.Random(1), 4)
    with Worker(tiny_model("full")) as worker:
        expected = [worker.run(request).tokens for request in requests]
        outcomes = [worker.submit(request) for request in requests]
        worker.step(3)
        worker.engine.executor.pressure = lambda now: Pressure.CRITICAL
        worker.step(3)
        stats = worker.service.stats()
        assert (stats.prefix_bytes, stats.running, stats.waiting) == (0, 1, 3)
        worker.drain()
    assert [outcome.tokens for outcome in outcomes] == expected


def test_the_context_is_what_the_budget_holds(tiny_model):
    with Worker(tiny_model("full")) as worker:
        worker.set_budget(budget_for(worker.footprint, 600))
        context = worker.service.stats().context
        assert 600 <= context < 750
        assert worker.run(raw([1] * context, 1)).failed.fault == Fault.CONTEXT_OVERFLOW
        assert len(worker.run(raw([1] * (context - 5), None, endless())).tokens) == 5


def test_a_prompt_that_the_ceiling_falls_under_before_it_is_accepted_is_refused(tiny_model):
    with Worker(tiny_model("full")) as worker:
        handle, lower = worker.service.handle, SetBudget(*[budget_for(worker.footprint, 200)] * 2)
        worker.service.handle = lambda command: (handle(command), handle(lower))
        assert worker.run(raw([1] * 600, 1)).failed.fault == Fault.CONTEXT_OVERFLOW


def test_a_budget_below_the_weights_is_refused_with_the_figures(tiny_model):
    with pytest.raises(ValueError, match=r"budget of 0\.1 MB is too small: the weights take 0\.4 MB"):
        Worker(tiny_model("full"), memory_budget=100_000)


def test_quantized_keys_and_values_are_smaller_or_refused(tiny_model):
    sizes = []
    for bits in (None, 8, 4):
        with Worker(tiny_model("full"), kv_bits=bits) as worker:
            sizes.append(worker.footprint.token_bytes)
    assert sizes == [512, 160, 96]
    with pytest.raises(ValueError, match=r"kv_bits.*attention sinks"):
        Worker(tiny_model("sinks"), kv_bits=8)


def test_rows_that_all_outgrow_their_buffers_at_once_stay_within_the_budget(tiny_model):
    prompt = random_tokens(random.Random(2), 228)
    gc.collect()
    others = mx.get_active_memory()
    with Worker(tiny_model("full", num_hidden_layers=8), speculation=False) as worker:
        worker.run(raw(prompt, 1))
        worker.set_budget(budget := budget_for_rows(worker, 9, 256))
        worker.engine.executor.runner.reset_peak_memory()
        outcome = worker.run(raw(prompt, 8, choices=8))
        assert worker.service.stats().peak_memory - others <= budget + IN_FLIGHT
        assert worker.service.stats().preemptions > 0
    assert [choice.tokens for choice in outcome.choices] == [outcome.tokens] * 8


def test_a_prefix_on_disk_is_read_while_other_programs_press(tiny_model, tmp_path):
    request = raw(random_tokens(random.Random(3), 300), 2)
    with Worker(tiny_model("full"), disk_cache=DiskCache(str(tmp_path), 10**9)) as worker:
        worker.run(request)
        worker.flush()
        worker.engine.executor.pressure = lambda now: Pressure.CRITICAL
        worker.step()
        assert not worker.service.stats().prefix_bytes
        assert worker.run(request).usage.cached_tokens == 299


@pytest.mark.parametrize("ceiling_falls", [False, True])
def test_a_budget_that_shrinks_pauses_accepted_requests_until_it_gets_what_it_asks_for(
    tiny_model, ceiling_falls
):
    requests = [raw([1] * 220, 200), raw([2] * 300, 1, choices=2)]
    with Worker(tiny_model("full"), speculation=False) as worker:
        expected = [worker.run(request).tokens for request in requests]
        info, outcomes = worker.service.info, [worker.submit(request) for request in requests]
        worker.step()
        budget, grants = info.min_budget, 0
        while not all(outcome.ended for outcome in outcomes):
            worker.set_budget(budget, budget if ceiling_falls else info.max_budget)
            worker.step()
            stats = worker.service.stats()
            assert stats.memory_used <= budget and stats.memory_needed <= stats.memory_wanted
            assert (stats.context == info.context) != ceiling_falls
            if stats.memory_needed > budget:
                assert not stats.running and stats.memory_full
                budget, grants = stats.memory_needed, grants + 1
    assert grants >= 2
    assert [outcome.tokens for outcome in outcomes] == expected


def test_memory_is_full_for_a_queued_request_and_not_for_a_narrow_chunk(tiny_model):
    with Worker(tiny_model("full"), speculation=False) as worker:
        info, first = worker.service.info, worker.submit(raw([1] * 450, 2))
        worker.set_budget(info.min_budget, info.max_budget)
        worker.step()
        if (budget := worker.service.stats().memory_needed) > info.min_budget:
            worker.set_budget(budget, info.max_budget)
            worker.step()
        stats = worker.service.stats()
        assert stats.running and stats.memory_wanted > stats.memory_budget and not stats.memory_full
        worker.submit(raw([2] * 450, 2))
        worker.step()
        assert not first.ended and worker.service.stats().memory_full
