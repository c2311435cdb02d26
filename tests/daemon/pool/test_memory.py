import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxd.daemon.config.catalog import CommandLine, build_catalog
from mlxd.daemon.config.schema import Config
from mlxd.daemon.home import Home
from mlxd.daemon.pool.memory import Plan, Tenant, appetite, divide, has_room, least_share, plan_room


@st.composite
def tenancies(draw):
    tenants = []
    for key in range(draw(st.integers(0, 6))):
        busy = draw(st.booleans())
        tenants.append(
            Tenant(
                key,
                need=draw(st.integers(1, 50)),
                in_use=draw(st.integers(0, 50)) if busy else 0,
                appetite=draw(st.sampled_from([0, 1, 8, 10**12])),
                last_used=draw(st.integers(0, 9)),
                busy=busy,
                pinned=draw(st.booleans()),
                held=draw(st.booleans()),
            )
        )
    return sum(tenant.floor for tenant in tenants) + draw(st.integers(0, 100)), tenants


def after(tenants, gone):
    return [replace(t, in_use=0) if t.key in gone else t for t in tenants if t.key not in gone or t.pinned]


@given(tenancies(), st.integers(1, 200))
def test_a_plan_frees_enough_and_no_more_and_stops_nobody_busy_or_pinned(tenancy, need):
    budget, tenants = tenancy
    plan = plan_room(budget, tenants, need)
    assert (plan is None) == (sum(t.need for t in tenants if t.pinned) + need > budget)
    if plan:
        chosen = {*plan.evict, *plan.drain}
        assert not any(tenants[key].busy or tenants[key].pinned for key in plan.evict)
        assert has_room(budget, after(tenants, chosen), need)
        assert not any(has_room(budget, after(tenants, chosen - {key}), need) for key in chosen)


@given(tenancies())
def test_shares_cover_every_floor_and_add_up_to_the_budget(tenancy):
    budget, tenants = tenancy
    shares = divide(budget, tenants)
    assert all(shares[tenant.key] >= tenant.floor for tenant in tenants)
    assert sum(shares.values()) <= budget
    if any(tenant.appetite for tenant in tenants):
        assert sum(shares.values()) == budget


def test_traffic_moves_shares_only_when_it_outgrows_them():
    def shares(in_use):
        return divide(100, [Tenant("a", 10, in_use=in_use, busy=True), Tenant("b", 30)])

    assert shares(0) == shares(25) == {"a": 40, "b": 60}
    assert shares(50) == {"a": 60, "b": 40}


def test_the_least_recently_used_idle_model_leaves():
    tenants = [Tenant("new", 10, last_used=3), Tenant("old", 10, last_used=2), Tenant("busy", 10, busy=True)]
    assert plan_room(30, tenants, 10) == Plan(evict=("old",))


def test_the_busy_model_that_is_already_held_stays_the_one_to_leave():
    tenants = [Tenant("a", 10, busy=True, last_used=1), Tenant("b", 10, busy=True, last_used=9, held=True)]
    assert plan_room(20, tenants, 10) == Plan(drain=("b",))


def test_memory_on_its_way_back_is_waited_for():
    tenants = [Tenant("leaving", 10, leaving=True), Tenant("idle", 10)]
    assert not has_room(20, tenants, 10)
    assert plan_room(20, tenants, 10) == Plan()


@pytest.fixture
def offer(tmp_path):
    def build(weights, layers, settings=None, **config):
        shape = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
        stated = {"num_hidden_layers": layers, "max_position_embeddings": 40960, "quantization": {"bits": 4}}
        (tmp_path / "config.json").write_text(json.dumps(shape | stated | config))
        with (tmp_path / "model.safetensors").open("wb") as file:
            file.truncate(int(weights))  # sparse
        command_line = CommandLine({"m": tmp_path}, settings or {})
        return build_catalog(Config(), Home(tmp_path), command_line).offers["m"]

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
def test_the_cache_is_estimated_from_the_config(offer, config, token_bytes):
    assert offer(1, 32, **config).token_bytes == token_bytes


def test_a_small_model_costs_a_large_one_little_and_still_has_a_context(offer):
    offers = [offer(18e9, 64), offer(335e6, 28, {"context": 4096}), offer(90e6, 6, model_type="bert")]
    needs = [least_share(o.weight_bytes, o.token_bytes) for o in offers]
    tenants = [Tenant(i, needs[i], appetite=appetite(o)) for i, o in enumerate(offers)]
    assert divide(32 * 10**9, tenants)[0] > 30e9
    assert needs[1] - 335e6 > 2048 * offers[1].token_bytes
