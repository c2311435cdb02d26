"""The scheduler's policies on a Mac's cost curves. Times are simulated, so they are exact."""

from dataclasses import replace
from pkgutil import resolve_name
from statistics import mean
from unittest.mock import Mock

import pytest

from simulation import scenarios
from simulation.heuristics import HEURISTICS
from simulation.mac import Mac
from simulation.models import CURVES, HELD_OUT, MODELS
from simulation.scenarios import on_curve

QWEN, CODER = MODELS["Qwen3.6-35B-A3B"], MODELS["Qwen3-Coder-30B"]


@pytest.mark.parametrize("name", MODELS)
def test_a_full_prefix_cache_does_not_slow_prefill(name):
    assert scenarios.prefill_ratio(MODELS[name], 36, 32_000, full=True) < 1.15


@pytest.mark.parametrize("curve", ["experts", "dense", "latent", "cpu"])
@pytest.mark.parametrize("seed", range(3))
def test_a_prompt_alone_is_read_as_fast_as_in_fixed_chunks(curve, seed):
    assert scenarios.prefill_ratio(on_curve(curve), 128, 9000 + 2500 * seed, full=False, seed=seed) < 1.04


@pytest.mark.parametrize(
    ("curve", "ratio", "gap"),
    [("experts", 1.08, 0.7), ("dense", 1.1, 0.75), ("cpu", 1.3, 1)],
)
def test_a_stream_flows_beside_a_prompt_and_slows_it_little(curve, ratio, gap):
    measured = scenarios.beside_a_stream(on_curve(curve), 12_000)
    assert measured[0] < ratio and measured[1] < gap


def test_a_model_that_is_known_to_expand_its_cache_gets_wide_chunks_beside_a_stream():
    ratio, gap = scenarios.beside_a_stream(MODELS["GLM-4.7-Flash"], 12_000)
    assert ratio < 1.3 and gap < 6


@pytest.mark.parametrize("model", [CODER, QWEN], ids=["attention", "recurrent"])
def test_a_burst_of_short_prompts_shares_passes(model):
    mac = Mac(model).warm_up()
    shared, before = mac.text(300), len(mac.runner.passes)
    clients = [mac.submit(shared + mac.text(20 + 5 * (index % 9)), 2) for index in range(48)]
    mac.drain()
    passes = mac.runner.passes[before:]
    assert len(passes) <= 10
    assert sum(rows * width for rows, width in passes) < 1.35 * (300 + 48 * 41)
    assert all(client.tokens[0] == client.right_tokens(0) for client in clients)


def test_a_long_prompt_that_stops_early_for_a_snapshot_is_not_batched_with_short_ones():
    mac = Mac(QWEN).warm_up()
    long = mac.submit(mac.text(20_000), 1, boundaries=[60, 19_995])
    short = [mac.submit(mac.text(65), 1) for _ in range(6)]
    mac.drain()
    assert long.seconds < 1.15 * scenarios.fixed_chunk_seconds(QWEN, 20_000)
    assert all(client.seconds < 1 for client in short)


@pytest.mark.parametrize("curve", ["experts", "dense"])
@pytest.mark.parametrize("stall", [5, 20, 60, 600])
def test_a_stall_in_the_first_chunk_is_soon_forgotten(curve, stall):
    mac = Mac(model := on_curve(curve))
    mac.runner.stall = stall
    mac.ask(mac.text(4000), 1)
    assert mac.ask(mac.text(8000), 1).seconds < 1.1 * scenarios.fixed_chunk_seconds(model, 8000)


def test_a_batch_that_met_a_stall_does_not_wait_as_long_again():
    mac = Mac(CODER, lacks=["can_batch"]).warm_up()
    streams = [mac.submit(mac.text(50), 600) for _ in range(2)]
    mac.run_until(lambda: len(streams[1].times) > 20)
    mac.runner.stall = 30
    mac.run_until(lambda: not mac.runner.stall)
    for stream in streams:
        stream.times = [mac.runner.now]
    mac.drain()
    assert max(stream.longest_gap for stream in streams) < 1.5


def test_a_short_prompt_that_shares_the_start_of_a_long_one_does_not_wait_for_other_long_ones():
    mac = Mac(CODER).warm_up()
    system = mac.text(200)
    mac.submit(mac.text(30_000), 1)
    mac.submit(system + mac.text(40_000), 1)
    assert mac.ask(system + mac.text(20), 1).seconds < 4


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("pair", [1e-6, 6e-6], ids=["cheap attention", "dear attention"])
def test_noisy_timings_do_not_stall_a_stream(seed, pair):
    mac = Mac(replace(CODER, curve=replace(CURVES["cpu"], pair=pair)), noise=0.1, seed=seed).warm_up()
    stream = mac.submit(mac.text(35), None)
    mac.run_until(lambda: len(stream.times) > 3)
    mac.ask(mac.text(1000), 1)
    assert stream.longest_gap < 1.2


def test_a_stream_that_waited_for_a_chunk_does_not_also_wait_for_a_pass_run_ahead():
    mac = Mac(CODER).warm_up()
    stream = mac.submit(mac.text(35), None)
    mac.run_until(lambda: len(stream.times) > 5)
    mac.ask(mac.text(500), 1)
    passes, tokens = len(mac.runner.passes), len(stream.times)
    mac.run_until(lambda: len(stream.times) > tokens)
    assert len(mac.runner.passes) == passes + 1


def test_the_many_prompts_of_one_request_hold_up_others_no_more_than_one_prompt_would():
    mac = Mac(CODER, max_batch=8).warm_up()
    stream = scenarios.start_stream(mac, 15)
    many = [mac.submit(mac.text(1000), 1, sibling=index > 0) for index in range(40)]
    mac.step()
    assert mac.ask(mac.text(20), 1).seconds < 1.5
    mac.run_until(lambda: all(client.ended for client in many))
    assert stream.longest_gap < 1


def test_the_many_prompts_of_one_request_advance_while_others_keep_the_queue_full():
    mac = Mac(CODER, max_batch=2)
    many = [mac.submit(mac.text(20), 5, sibling=index > 0) for index in range(3)]
    for _ in range(100):
        while mac.scheduler.queue.num_waiting < 5:
            mac.submit(mac.text(20), 5)
        mac.step()
    assert all(client.ended for client in many)


def test_the_last_chunk_gives_the_first_token():
    mac = Mac(CODER).warm_up()
    before = len(mac.runner.passes)
    mac.ask(mac.text(200), 1)
    assert mac.runner.passes[before:] == [(1, 200)]


def test_short_rows_share_a_pass_unless_they_need_padding_that_costs_more_than_another():
    def batch_sizes(long_prompt, lacks=("can_group",)):
        mac = Mac(MODELS["Qwen3.6-27B"], lacks=lacks).warm_up()
        long = mac.submit(mac.text(long_prompt), None)
        mac.run_until(lambda: len(long.times) > 5)
        short = [mac.submit(mac.text(300), None) for _ in range(7)]
        mac.run_until(lambda: all(len(client.times) > 5 for client in short))
        return sorted(len(batch.sequences) for batch in mac.scheduler.cache.batches)

    assert batch_sizes(5000) == batch_sizes(120_000, lacks=()) == [8]
    assert batch_sizes(120_000) in ([1, 7], [2, 6])


def test_requests_come_and_go_without_a_copy_of_those_that_stay():
    mac = Mac(CODER).warm_up()
    staying = [mac.submit(mac.text(6000), None) for _ in range(3)]
    mac.run_until(lambda: all(len(client.times) > 5 for client in staying))
    mac.ask(mac.text(50), 8)
    before = mac.runner.copied_bytes
    for _ in range(20):
        mac.ask(mac.text(50), 8)
    assert mac.runner.passes[-1][0] == 4
    assert mac.runner.copied_bytes - before < 6000 * mac.spec.footprint.token_bytes


def test_a_turn_copies_its_cached_conversation_once():
    mac = Mac(CODER).warm_up()
    history = mac.text(20_000)
    mac.submit(history, None)
    mac.run_until(lambda: mac.clients[-1].times)
    mac.cancel(mac.clients[-1])
    mac.ask(mac.text(200), 1)
    mac.drain()
    before = mac.runner.copied_bytes
    mac.ask(history + mac.text(100), 600)
    copies = (mac.runner.copied_bytes - before) / (20_000 * mac.spec.footprint.token_bytes)
    assert 1 < copies < 1.2


def mean_speed_ups(curve, acceptance):
    """Over two seeds, as one run's luck with its drafts is a few percent."""
    runs = [scenarios.draft_speed_ups(on_curve(curve), acceptance, seed=seed) for seed in range(2)]
    return map(mean, zip(*runs, strict=True))


@pytest.mark.parametrize("curve", ["experts", "dense", "latent"])
@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.9])
def test_draft_depth_is_near_the_best_fixed_one(curve, acceptance):
    speed, best = mean_speed_ups(curve, acceptance)
    assert speed > max(0.97, 0.95 * best)


def test_a_head_whose_later_drafts_are_worse_is_not_run_too_deep():
    speed, best = scenarios.draft_speed_ups(on_curve("experts"), 0.8, fading=0.5)
    assert speed > 0.965 * best


def test_drafts_are_used_where_latent_attention_is_absorbed():
    speed, best = scenarios.draft_speed_ups(MODELS["GLM-4.7-Flash"], 0.8)
    assert speed > 0.95 * best > 1.1


@pytest.mark.parametrize("curve", ["experts", "dense"])
def test_drafts_are_used_although_their_first_passes_compile_kernels(curve):
    speed, best = scenarios.draft_speed_ups(on_curve(curve), 0.8, compile_seconds=0.15)
    assert speed > 0.88 * best


def test_streams_share_a_pass_although_two_tokens_cost_more_than_two_passes():
    model = on_curve("step")
    seconds = scenarios.streams_after_a_pair(model, lacks=["can_group"])
    assert seconds < 1.2 * 200 * model.curve.seconds(8, 1, 300)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("lacks", [(), ("can_group",)])
def test_short_rows_are_not_padded_to_a_long_one_whose_context_is_dear(seed, lacks):
    model = on_curve("tiny")
    apart = 60 * (model.curve.seconds(15, 1, 100) + model.curve.seconds(1, 1, 13_000))
    assert scenarios.chats_beside_a_long_stream(model, 13_000, seed, noise=0.25, lacks=lacks) < 1.5 * apart


def test_drafts_go_deeper_where_six_tokens_cost_less_than_five():
    speed, best = mean_speed_ups("dip", 0.8)
    assert speed > 0.9 * best > 1.2


@pytest.mark.parametrize("curve", HELD_OUT)
def test_prompts_and_streams_hold_on_a_held_out_curve(curve):
    model = on_curve(curve)
    assert scenarios.prefill_ratio(model, 128, 12_000, full=False) < 1.1
    assert scenarios.beside_a_stream(model, 12_000)[1] < 1.2


@pytest.mark.parametrize("curve", HELD_OUT)
@pytest.mark.parametrize("acceptance", [0.5, 0.9])
def test_drafts_hold_on_a_held_out_curve(curve, acceptance):
    speed, best = scenarios.draft_speed_ups(on_curve(curve), acceptance)
    assert speed > 0.9 * best


@pytest.mark.parametrize("name", HEURISTICS)
def test_each_heuristic_that_the_simulator_switches_off_exists(name):
    assert resolve_name(f"mlxd.worker.engine.{HEURISTICS[name].target}") != HEURISTICS[name].off


@pytest.mark.parametrize(("curve", "rows", "least", "most"), [("tiny", 32, 0, 0.1), ("dense", 1, 0.9, 1)])
def test_drafters_that_gain_nothing_are_asked_only_as_often_as_costs_little(curve, rows, least, most):
    mac = Mac(on_curve(curve)).warm_up()
    lookup = mac.scheduler.speculator.drafters[-1]
    lookup.draft = Mock(wraps=lookup.draft)
    scenarios.seconds_for(mac, [mac.text(20) for _ in range(rows)], 200)
    assert least < lookup.draft.call_count / (200 * rows) < most


def test_a_large_batch_that_had_no_use_for_drafts_does_not_keep_them_from_the_next_request():
    mac = Mac(on_curve("tiny")).warm_up()
    scenarios.seconds_for(mac, [mac.text(20) for _ in range(32)], 200)
    lookup = mac.scheduler.speculator.drafters[-1]
    lookup.draft = Mock(wraps=lookup.draft)
    mac.ask(mac.text(20), 10)
    assert lookup.draft.called


def test_a_prediction_is_drafted_at_once_beside_replies_that_have_no_use_for_drafts():
    mac = Mac(on_curve("tiny")).warm_up()
    first = mac.ask(mac.text(30), 100)
    others = [mac.submit(mac.text(20), 1000) for _ in range(3)]
    mac.run_until(lambda: all(len(each.tokens[0]) >= 200 for each in others))
    assert len(mac.ask(first.prompt, 100, predicted=first.tokens[0]).times) < 30


def test_a_drafter_that_has_become_right_is_used_again():
    mac = Mac(on_curve("dense"), drafter=scenarios.MTP).warm_up()
    mac.runner.acceptance = 0.0
    poor = mac.ask(mac.text(100), 600).usages[0]
    mac.runner.acceptance = 0.9
    good = mac.ask(mac.text(100), 1500).usages[0]
    assert poor.drafted_tokens < 100 and good.accepted_drafts > 750
