import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxd.daemon.catalog.builder import build_catalog
from mlxd.daemon.catalog.catalog import CommandLine
from mlxd.daemon.config.schema import Config
from mlxd.daemon.home import Home
from mlxd.daemon.pool.memory.planner import Claim, plan_memory
from mlxd.daemon.pool.memory.sizes import Sizes


def claim(key, floor, needed=0, wanted=0, ceiling=100, **facts):
    return Claim(key, floor, max(floor, needed), max(floor, needed, wanted), ceiling, **facts)


@st.composite
def situations(draw):
    """Loaded models that fit the budget, and a line of models that each fit beside the pinned ones."""
    flag, size = st.booleans(), st.integers(0, 40)
    others, line = [], []
    for key in range(draw(st.integers(0, 5))):
        floor, running = 1 + draw(size), draw(flag)
        needed = floor + running * draw(size)
        facts = {"running": running, "protected": running and draw(flag), "evictable": draw(flag)}
        facts |= {"weight": draw(st.sampled_from([0, 1, 8, 10**12])), "recently_used": draw(flag)}
        facts |= {"cached": draw(size), "occupied": 2 * draw(size)}
        others.append(claim(key, floor, needed, needed + running * draw(size), held=draw(flag), **facts))
    paused = [1 + draw(size) for _ in range(draw(st.integers(0, 2)))]
    total = sum(other.needed for other in others) + sum(paused) + 1 + draw(size)
    ceiling = total - sum(other.floor for other in others if not other.evictable)
    for floor in [*paused, *(None for _ in range(draw(st.integers(0, 2))))]:
        needed = draw(st.integers(floor or 1, ceiling))
        line.append(claim(10 + len(line), floor or needed, needed, ceiling=ceiling, loaded=bool(floor)))
    overdue = draw(st.integers(0, len(line)))
    line = [replace(one, overdue=place < overdue) for place, one in enumerate(draw(st.permutations(line)))]
    return total, [replace(one, ceiling=ceiling + (not one.evictable) * one.floor) for one in others], line


@settings(max_examples=300)
@given(situations())
def test_a_plan_keeps_to_the_budget_and_disturbs_only_whom_it_may(situation):
    total, others, line = situation
    plan = plan_memory(total, others, line)
    assert sum(plan.budgets.values()) <= total
    served = [one for one in line if one.key in plan.budgets and one.key not in plan.blocked]
    assert all(plan.budgets[one.key] >= one.needed for one in served)
    for one in others:
        budget = plan.budgets.get(one.key, 0)
        assert (one.key in plan.evict) != (budget >= one.floor)
        assert one.evictable or budget
        if one.running and budget < one.needed:
            assert not one.protected and any(other.overdue for other in served)
    if line and line[0].overdue and not any(one.protected for one in others):
        assert line[0] in served
    if line and not any(one.running for one in others):
        assert line[0] in served


def test_traffic_moves_budgets_only_when_it_outgrows_them():
    def budgets(needed, wanted=0):
        others = [claim("a", 10, needed, wanted, running=True), claim("b", 30, recently_used=True)]
        return plan_memory(100, others, []).budgets

    assert budgets(0) == budgets(35) == {"a": 40, "b": 60}
    assert budgets(60) == budgets(20, 60) == {"a": 60, "b": 40}
    assert budgets(20, 500) == {"a": 70, "b": 30}


@pytest.mark.parametrize(("cached", "budget"), [(0, 65), (20, 50), (60, 40)])
def test_a_long_conversation_keeps_the_memory_that_another_model_leaves_empty(cached, budget):
    others = [claim("a", 10, cached=50, occupied=65), claim("b", 30, cached=cached)]
    assert plan_memory(100, others, []).budgets == {"a": budget, "b": 100 - budget}


def test_a_model_idle_for_some_time_leaves_for_queued_requests():
    plan = plan_memory(100, [claim("a", 10, 20, 500, outgrown_budget=70, running=True), claim("b", 30)], [])
    assert (plan.evict, plan.budgets) == ({"b": "a"}, {"a": 100})


@pytest.mark.parametrize("outgrown_budget", [0, 40], ids=["nothing is queued", "free memory is tried first"])
def test_an_idle_model_stays_when_its_memory_may_only_widen_a_chunk(outgrown_budget):
    others = [claim("a", 10, 20, 500, outgrown_budget=outgrown_budget, running=True), claim("b", 30)]
    assert plan_memory(100, others, []).budgets == {"a": 70, "b": 30}


def test_the_least_recently_used_idle_model_leaves():
    others = [claim("new", 30, last_used=3), claim("old", 30, last_used=2), claim("busy", 30, running=True)]
    assert plan_memory(100, others, [claim("c", 30, loaded=False)]).evict == {"old": "c"}


def test_the_busy_model_that_is_already_held_stays_the_one_to_leave():
    others = [claim("a", 50, running=True, last_used=1), claim("b", 50, running=True, last_used=9, held=True)]
    plan = plan_memory(100, others, [claim("c", 50, loaded=False)])
    assert (plan.hold, plan.blocked, plan.evict) == ({"b"}, {"c": ["b"]}, {})


@pytest.mark.parametrize(("needed", "budgets"), [(40, {"a": 60, "b": 40}), (80, {"b": 100})])
def test_a_long_reply_is_paused_with_its_model_loaded_if_the_weights_can_stay(needed, budgets):
    line = [claim("b", needed, loaded=False, overdue=True)]
    assert plan_memory(100, [claim("a", 30, 90, running=True)], line).budgets == budgets


@pytest.mark.parametrize("overdue", [False, True])
def test_a_small_model_overtakes_a_large_one_until_that_is_overdue(overdue):
    line = [claim("large", 90, loaded=False, overdue=overdue), claim("small", 10, loaded=False)]
    plan = plan_memory(100, [claim("a", 50, running=True, protected=True)], line)
    assert ("small" in plan.budgets) != overdue


@pytest.mark.parametrize("needed", [90, 150])
def test_a_reply_gets_the_room_that_it_was_promised_before_the_ceiling_fell(needed):
    plan = plan_memory(100, [claim("pinned", 40, evictable=False)], [claim("a", 10, needed, ceiling=60)])
    assert plan.budgets == {"a": needed}


@pytest.fixture
def served(tmp_path):
    def build(weights, layers, settings=None, **config):
        shape = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
        shape |= {"model_type": "llama"}
        stated = {"num_hidden_layers": layers, "max_position_embeddings": 40960, "quantization": {"bits": 4}}
        (tmp_path / "config.json").write_text(json.dumps(shape | stated | config))
        with (tmp_path / "model.safetensors").open("wb") as file:
            file.truncate(int(weights))  # sparse
        command_line = CommandLine({"m": tmp_path}, settings or {})
        return build_catalog(Config(), Home(tmp_path), command_line).models["m"]

    return build


@pytest.mark.parametrize(
    ("config", "token_bytes"),
    [
        ({}, 32 * 4096),
        ({"full_attention_interval": 4}, 8 * 4096),
        ({"layer_types": ["sliding_attention", "full_attention"] * 16}, 16 * 4096),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 32 * 576 * 2),
        ({"settings": {"kv_bits": 8}}, 32 * 2048),
        ({"num_key_value_heads": [8, 4]}, 0),
    ],
)
def test_the_cache_is_estimated_from_the_config(served, config, token_bytes):
    assert served(1, 32, **config).token_bytes == token_bytes


def test_a_small_model_costs_a_large_one_little_and_still_has_a_context(served):
    models = [served(18e9, 64), served(335e6, 28, {"context": 4096}), served(90e6, 6, model_type="bert")]
    sizes = [Sizes.guessed(one) for one in models]
    claims = [
        claim(index, size.usual, ceiling=32 * 10**9, weight=size.weight([models[index]]))
        for index, size in enumerate(sizes)
    ]
    assert plan_memory(32 * 10**9, claims, []).budgets[0] > 30e9
    assert sizes[1].usual - 335e6 > 2048 * models[1].token_bytes
