"""Memory, slots and the disk, on the shapes of real models. The simulated runner checks every plan."""

import tracemalloc
from dataclasses import replace

import pytest

from mlxd.worker.plan.budget import budget_for
from mlxd.worker.plan.spec import Pressure
from simulation import scenarios
from simulation.mac import Mac, PlainReply
from simulation.models import MODELS

CODER, GEMMA = MODELS["Qwen3-Coder-30B"], MODELS["Gemma 4 31B"]


@pytest.mark.parametrize("name", MODELS)
def test_the_context_is_near_what_mlx_lm_holds(name):
    for gigabytes in (24, 32, 36, 48, 64, 96, 128):
        theirs = scenarios.mlx_lm_context(MODELS[name], gigabytes)
        assert scenarios.context(MODELS[name], gigabytes) >= 0.85 * theirs, gigabytes


@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_runs_to_the_end_of_the_context_and_its_turns_hit(name):
    mac = Mac(MODELS[name], budget=budget_for(MODELS[name].spec().footprint, 6000))
    history = mac.text(mac.context - 700)
    for turn in range(3):
        client = mac.ask(history, None if turn == 2 else 100)
        assert not turn or len(history) - client.usages[0].cached_tokens < 220
        history = history[:-5] + mac.text(200)
    assert len(client.prompt) + len(client.tokens[0]) == mac.context


@pytest.mark.parametrize("budget", [None, budget_for(CODER.spec().footprint, 3000)], ids=["slots", "memory"])
def test_many_endless_choices_do_not_keep_a_short_request_waiting(budget):
    mac = Mac(CODER, budget=budget).warm_up()
    many = mac.submit(mac.text(100), None, choices=64)
    mac.run_until(lambda: len(many.times) > 500)
    assert mac.ask(mac.text(200), 1).seconds < 1
    assert all(tokens == many.right_tokens(choice) for choice, tokens in enumerate(many.tokens))


def test_the_padding_of_short_rows_does_not_keep_a_request_waiting():
    mac = Mac(CODER, 36).warm_up()
    streams = []
    for length in (18_000, 50, 50, 50):
        streams.append(mac.submit(mac.text(length), 3000))
        mac.run_until(lambda: len(streams[-1].times) > 5)
    assert mac.ask(mac.text(18_000), 1).seconds < 1.5 * scenarios.fixed_chunk_seconds(CODER, 18_000)


def test_one_chunk_that_took_far_more_memory_does_not_keep_later_ones_narrow():
    mac = Mac(CODER, budget=budget_for(CODER.spec().footprint, 3000))
    mac.scheduler.cache.workspace.record(1, 32, 32, 20 * mac.spec.footprint.pass_bytes(1, 32, 32))
    mac.ask(mac.text(2900), 1)
    assert len(mac.runner.passes) < 2 * 2900 / 32


def test_short_prompts_do_not_undo_what_a_wide_chunk_showed_of_its_memory():
    mac = Mac(CODER)
    workspace, measured = mac.scheduler.cache.workspace, 2 * mac.spec.footprint.pass_bytes(1, 512, 512)
    workspace.record(1, 512, 512, measured)
    for _ in range(10):
        mac.ask(mac.text(10), 1)
    assert workspace.chunk_bytes(1, 512, 512) >= measured


def test_a_choice_that_cannot_start_ends_only_its_request():
    replies = [PlainReply()]
    mac = Mac(CODER)
    bad, good = mac.submit(mac.text(30), 9, choices=2, new_reply=replies.pop), mac.submit(mac.text(30), 9)
    mac.drain()
    assert bad.failed and len(good.tokens[0]) == 9 and not mac.scheduler.cache.ledger.live


def test_queued_choices_take_no_memory():
    mac = Mac(CODER, max_batch=2)
    prompt = mac.text(30_000)
    tracemalloc.start()
    mac.submit(prompt, 10, choices=128)
    mac.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6e6


def converse(mac, turns, tokens):
    """Each turn's template rewrites the last reply."""
    history = mac.text(5000)
    for _ in range(turns):
        history = history[:-5] + mac.text(tokens)
        mac.ask(history, tokens // 2)
        mac.drain()
        mac.runner.now += 40
    return history[:-5] + mac.text(tokens)


@pytest.mark.parametrize("name", ["Gemma 4 31B", "Qwen3.6-27B", "Qwen3-Coder-30B"])
@pytest.mark.parametrize("tokens", [40, 400])
def test_a_turn_writes_about_as_much_as_its_new_tokens_take(name, tokens):
    def written(turns):
        mac = Mac(MODELS[name])
        converse(mac, turns, tokens)
        return mac.runner.written_bytes

    footprint = MODELS[name].spec().footprint
    new_bytes = 1.5 * tokens * (footprint.token_bytes + footprint.window_token_bytes)
    assert (written(31) - written(1)) / 30 < 2 * new_bytes + footprint.span_bytes(128)


def test_snapshots_of_a_whole_cache_are_written_in_proportion_to_the_conversation():
    mac = Mac(replace(MODELS["Qwen3.6-35B-A3B"], opaque=True), lacks=["can_batch", "can_group", "can_undo"])
    prompt = []
    for _ in range(16):
        mac.ask(prompt := prompt[:-5] + mac.text(8000), 1)
        mac.drain()
    assert mac.runner.written_bytes < 3.5 * mac.spec.footprint.snapshot_bytes(len(prompt))
    mac.restart(crash=True)
    assert mac.ask(prompt, 1).usages[0].cached_tokens > 0.6 * len(prompt)


@pytest.mark.parametrize(("how", "most_lost"), [("exit", 0), ("crash after a pause", 0), ("crash", 2400)])
def test_a_restart_resumes_near_the_end(how, most_lost):
    mac = Mac(GEMMA)
    prompt = converse(mac, 12, 300)
    if "pause" in how:
        mac.runner.now += 600
        mac.step()
        mac.drain()
    mac.restart(crash="crash" in how)
    assert len(prompt) - 300 - mac.ask(prompt, 1).usages[0].cached_tokens <= most_lost


def test_a_warning_from_the_system_sheds_prefixes_and_stops_nobody():
    mac = Mac(CODER)
    first = mac.ask(mac.text(5000), 1)
    streams = [mac.submit(mac.text(50), 4000) for _ in range(3)]
    mac.pressure = Pressure.WARNING
    mac.run_until(lambda: all(len(stream.times) > 3500 for stream in streams))
    assert not mac.scheduler.cache.ledger.cached and not mac.scheduler.queue.preemptions
    assert mac.ask(first.prompt, 1).usages[0].cached_tokens == 4999


def test_a_lasting_warning_does_not_have_each_turn_of_an_agent_written_out():
    def written(pressure):
        mac = Mac(GEMMA)
        mac.pressure, history = pressure, mac.text(5000)
        for _ in range(12):
            mac.ask(history := history[:-5] + mac.text(100), 50)
            for _ in range(8):  # a tool runs
                mac.runner.now += 0.5
                mac.step()
        return mac.runner.written_bytes

    assert written(Pressure.WARNING) < 1.5 * written(Pressure.NORMAL)


def test_a_warning_takes_nothing_in_use_in_place_of_what_is_not_written_yet():
    mac = Mac(GEMMA)
    ledger = mac.scheduler.cache.ledger
    mac.ask(mac.text(600), 50)
    mac.step()
    earlier = list(ledger._resident)
    mac.runner.now += 60
    mac.ask(mac.text(5000), 50)
    mac.step()
    in_use = [entry for entry in ledger._resident if entry.used_at == list(ledger._resident)[-1].used_at]
    mac.pressure = Pressure.WARNING
    for _ in range(20):
        mac.runner.now += 1
        mac.step()
    assert in_use and all(entry.in_memory for entry in in_use)
    assert earlier and not any(entry.in_memory for entry in earlier)


@pytest.mark.parametrize("method", ["allowed", "expected_tokens", "push"])
def test_a_fault_in_one_reply_ends_only_its_request(method):
    class Faulty(PlainReply):
        calls = 0

    def fail_in_time(self, *arguments):
        self.calls += 1
        if self.calls > 7:
            raise RuntimeError("the grammar broke")
        return getattr(PlainReply, method)(self, *arguments)

    setattr(Faulty, method, fail_in_time)
    mac = Mac(CODER, drafter=scenarios.MTP)
    mac.runner.acceptance = 0.95
    good, bad = mac.submit(mac.text(30), 200), mac.submit(mac.text(30), 200, choices=2, new_reply=Faulty)
    mac.drain()
    assert "the grammar broke" in bad.failed.message
    assert (
        good.usages[0].accepted_drafts
        and good.tokens[0] == good.right_tokens(0)
        and len(good.tokens[0]) == 200
    )


def test_a_stream_goes_on_while_a_lower_budget_waits_for_the_disk():
    mac = Mac(GEMMA).warm_up()
    mac.runner.disk_bytes_per_second = 2e8
    earlier = mac.ask(mac.text(1500), 50)  # its snapshots are too near its start to be written at once
    stream = mac.submit(mac.text(50), 500)
    mac.run_until(lambda: len(stream.times) > 3)
    began = mac.runner.now
    mac.set_budget(budget := budget_for(GEMMA.spec().footprint, 600))
    mac.run_until(lambda: not mac.scheduler.cache.shrinking)
    assert mac.runner.now - began > 3 and mac.runner.used <= budget
    mac.drain()
    assert stream.longest_gap < 0.2 and not mac.scheduler.queue.preemptions
    mac.set_budget(100 << 30)
    assert mac.ask(earlier.prompt, 1).usages[0].cached_tokens > 1490


def test_an_idle_worker_that_waits_for_the_disk_takes_no_more_memory_than_it_held():
    mac = Mac(GEMMA).warm_up()
    mac.runner.disk_bytes_per_second = 2e8
    mac.ask(mac.text(1500), 50)
    mac.step()
    held = mac.runner.used
    mac.set_budget(budget_for(GEMMA.spec().footprint, 600))
    mac.step()
    assert mac.scheduler.cache.shrinking
    late = mac.submit(mac.text(500), 20)
    while not late.ended:
        mac.step()
        assert mac.runner.used <= held


def test_a_lower_budget_does_not_wait_for_ever_for_a_stalled_disk():
    mac = Mac(GEMMA).warm_up()
    mac.runner.disk_bytes_per_second = 1e3
    mac.ask(mac.text(6000), 1)
    stream, began = mac.submit(mac.text(50), 1500), mac.runner.now
    mac.set_budget(budget := budget_for(GEMMA.spec().footprint, 2000))
    mac.run_until(lambda: not mac.scheduler.cache.shrinking)
    assert mac.runner.now - began < 16 and mac.runner.used <= budget and not stream.ended


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_request_lends_its_priority_to_its_prefix_only_until_it_is_cancelled(cancelled):
    mac = Mac(CODER).warm_up()
    long = mac.submit(mac.text(60_000), 1)
    waiter, medium = mac.submit(long.prompt[:12_000] + mac.text(10), 1), mac.submit(mac.text(20_000), 1)
    mac.step()
    if cancelled:
        mac.cancel(waiter)
    source, other = mac.scheduler.cache.sequences
    mac.run_until(lambda: max(source.num_computed, other.num_computed) > 10_000)
    assert (other.num_computed > source.num_computed) == cancelled
    mac.drain()
    assert long.usages and medium.usages
