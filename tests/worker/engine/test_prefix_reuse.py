import random

import pytest

from mlxd.protocol.commands import DiskCache
from mlxd.protocol.events import Progress
from mlxd.protocol.generation import Chat, Generation, Message, Thinking, Tool, ToolCall
from mlxd.worker.plan.budget import budget_for
from support.worker import Worker, endless, random_tokens, raw

SYSTEM = Message("system", "Be brief and be right. " * 30)


def chat(*messages, tools=(), max_tokens=4, **settings):
    sampling, thinking = endless(temperature=0), Thinking(enabled=True)
    return Generation(Chat(messages, tools), sampling, thinking, max_tokens=max_tokens, **settings)


def computed(outcome):
    return outcome.usage.prompt_tokens - outcome.usage.cached_tokens


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("full", {}, {}),
        ("window", {}, {}),
        ("mamba", {}, {}),
        ("opaque", {}, {}),
        ("recurrent", {"mtp": True}, {}),
        ("full", {}, {"kv_bits": 8}),
    ],
)
def test_branching_conversations_equal_cold_runs(tiny_model, tmp_path, kind, options, settings):
    folder, rng = tiny_model(kind, **options), random.Random(7)
    settings = settings | {"disk_cache": DiskCache(str(tmp_path), 2_000_000)}
    worker, known, finished = Worker(folder, **settings), [random_tokens(rng, 270)], []
    for _ in range(10):
        requests = []
        for _ in range(rng.randint(1, 3)):
            base = rng.choice(known)
            base = base if rng.random() < 0.6 else base[: rng.randrange(len(base))]
            prompt = base + random_tokens(rng, rng.choice([0, 1, 30, 90]) if base else 5)
            requests.append(raw(prompt, rng.randint(1, 8), endless(seed=rng.randrange(99))))
        outcomes = [worker.submit(request) for request in requests]
        worker.step(rng.randrange(4))
        if rng.random() < 0.3:
            worker.cancel(rng.choice(outcomes))
        worker.drain()
        worker.assert_accounts_balance()
        for request, outcome in zip(requests, outcomes, strict=True):
            known.append(request.prompt.tokens + outcome.tokens)
            finished += [] if outcome.cancelled else [(request, outcome)]
        if (event := rng.random()) < 0.3:
            worker.evict(rng.randrange(worker.ledger.cached + 1))
        elif event < 0.5:
            worker.close()
            worker = Worker(folder, **settings)
    worker.close()
    with Worker(folder, prefix_cache=False, speculation=False, kv_bits=settings.get("kv_bits")) as cold:
        assert [outcome.reply for _, outcome in finished] == [
            cold.run(request).reply for request, _ in finished
        ]
    assert sum(outcome.usage.cached_tokens > 0 for _, outcome in finished) > len(finished) / 2


def test_each_turn_of_an_agent_reads_little_more_than_what_changed(tiny_model):
    tools, messages, earlier = (Tool("look", "Looks", {"type": "object"}),), [SYSTEM], []
    with Worker(tiny_model("recurrent", family="qwen3.6", mtp=True)) as worker:
        for turn in range(20):
            if turn % 4 == 0:
                # The template now drops the reasoning of the turns since the last user message.
                messages += [Message("assistant", "Done.", "Thinking it over.")] * bool(turn)
                messages.append(Message("user", f"Task {turn}"))
            else:
                call = ToolCall(f"call{turn}", "look", "{}")
                messages.append(Message("assistant", "", f"Step {turn}.", (call,)))
                messages.append(Message("tool", f"Result {turn}", tool_call_id=call.id))
            request = chat(*messages, tools=tools)
            tokens = worker.service._frontend.packed_tokens(request.prompt, request.thinking).tolist()
            unchanged = next(
                (i for i, (a, b) in enumerate(zip(tokens, earlier, strict=False)) if a != b), len(earlier)
            )
            assert computed(worker.run(request)) <= len(tokens) - unchanged + 16, turn
            earlier = tokens


@pytest.mark.parametrize("kind", ["full", "window", "recurrent"])
def test_a_regenerate_a_new_chat_and_choices_all_hit(tiny_model, kind):
    with Worker(tiny_model(kind, family="qwen3.6")) as worker:
        first = worker.run(chat(SYSTEM, Message("user", "One " * 20), choices=3))
        assert [computed(choice) < 16 for choice in first.choices] == [False, True, True]
        assert computed(worker.run(chat(SYSTEM, Message("user", "One " * 20)))) < 16
        assert computed(worker.run(chat(SYSTEM, Message("user", "Two")))) < 32


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_requests_that_arrive_together_compute_a_shared_prefix_once(tiny_model, kind):
    shared = random_tokens(random.Random(8), 300)
    with Worker(tiny_model(kind)) as worker:
        outcomes = [worker.submit(raw([*shared, agent, agent], 1)) for agent in range(4)]
        worker.drain()
    assert [outcome.usage.cached_tokens for outcome in outcomes] == [0, 300, 300, 300]


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_a_retry_resumes_a_cancelled_prefill(tiny_model, kind):
    request = raw(random_tokens(random.Random(9), 9000), 1)
    with Worker(tiny_model(kind)) as worker:
        worker.submit(raw([1], 10_000, endless()))
        worker.step(2)
        first = worker.submit(request)
        while len(first.progress) < 2:
            worker.step()
        read = first.progress[-1].computed_tokens
        worker.cancel(first)
        retry = worker.submit(request)
        worker.step()
        assert retry.progress[0].cached_tokens == read > 0


def test_conversations_share_the_memory_of_a_common_prefix(tiny_model):
    shared = random_tokens(random.Random(10), 1024)
    with Worker(tiny_model("full")) as worker:
        worker.run(raw([*shared, 0], 1))
        one = worker.ledger.cached
        for branch in range(1, 6):
            worker.run(raw([*shared, branch], 1))
        assert worker.ledger.cached < 1.1 * one


def test_a_prefix_too_large_to_copy_moves_into_its_row_and_back(tiny_model):
    prompt = random_tokens(random.Random(11), 3000)
    with Worker(tiny_model("full", num_hidden_layers=8)) as worker:
        first = worker.run(raw(prompt, 5, endless(temperature=0)))
        weights, one_copy = worker.service.info.weight_bytes, worker.ledger.cached
        worker.set_budget(weights + int(one_copy * 1.9))
        for _ in range(2):
            again = worker.run(raw(prompt, 5, endless(temperature=0)))
            assert (again.tokens, computed(again)) == (first.tokens, 1)
        worker.assert_accounts_balance()


@pytest.mark.parametrize(("kind", "on_disk"), [("full", False), ("recurrent", False), ("window", True)])
def test_the_next_turn_hits_up_to_the_end_of_the_context_that_the_budget_holds(
    tiny_model, tmp_path, kind, on_disk
):
    disk = DiskCache(str(tmp_path), 10**9) if on_disk else None
    with Worker(tiny_model(kind, family="qwen3.6"), disk_cache=disk) as worker:
        worker.set_budget(budget_for(worker.footprint, 230))
        messages, counts = [Message("user", "q" * 80)], []
        while not (outcome := worker.run(chat(*messages))).failed:
            counts.append(computed(outcome))
            messages += [Message("assistant", "Done.", "Hm."), Message("user", "w" * 10)]
            if on_disk:
                worker.evict(0)
    assert len(counts) > 3 and max(counts[1:]) < 50


def test_a_hit_is_reported_before_the_first_token(tiny_model):
    with Worker(tiny_model("full")) as worker:
        worker.run(raw([3] * 50, 1))
        assert worker.run(raw([3] * 51, 1, choices=2)).progress == [Progress(1, 50, 50)]
