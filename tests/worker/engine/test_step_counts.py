"""What a Mac would pay for in a step. These counts are the same on any device."""

import weakref

import mlx.core as mx
import pytest
import step_counts

from mlxd.worker.model.kv.batch import Stack
from mlxd.worker.model.kv.recurrent import RecurrentState
from mlxd.worker.plan.ops import Regroup, Restore, RowGroup
from support.worker import IN_FLIGHT, Worker


def test_a_plain_step_waits_once_and_builds_no_more_than_mlx_lm(tiny_model):
    folder = tiny_model("full", num_hidden_layers=8)
    ours, theirs = step_counts.plain_step(folder), step_counts.mlx_lm_step(folder)
    assert ours.waits == theirs.waits == pytest.approx(1)
    assert 100 < ours.primitives <= theirs.primitives


def test_the_graph_does_not_grow_with_the_batch(tiny_model):
    folder, sampling = tiny_model("full"), {"temperature": 0.7, "top_k": 20, "presence_penalty": 1.5}
    few, many = (step_counts.plain_step(folder, rows, **sampling) for rows in (2, 12))
    assert few.waits == many.waits == pytest.approx(1)
    assert many.primitives <= few.primitives + 10


def test_a_networks_drafts_stay_on_the_device(tiny_model):
    assert step_counts.drafted_step(tiny_model("recurrent", mtp=True), 3).waits == pytest.approx(1)


def test_a_join_and_a_leave_copy_no_other_row_and_do_not_wait_for_each_layer(tiny_model):
    counts, row_bytes = step_counts.join_and_leave(tiny_model("full", num_hidden_layers=20), 3, 400)
    assert counts.waits < 16 and counts.allocated < row_bytes


def test_rows_that_are_restored_and_joined_at_once_do_not_take_their_memory_twice(tiny_model):
    with Worker(tiny_model("full", num_hidden_layers=20)) as worker:
        runner = worker.service.engine.executor.runner
        plan = [Restore(batch, 0, 768, [], None, move=False) for batch in range(4)]
        with step_counts.counting() as counts:
            runner.execute(
                [*plan, Regroup(0, [RowGroup([(batch, 0) for batch in range(4)], 4, 768)], by_layer=False)]
            )
        assert counts.waits == 1
        assert counts.allocated < 1.4 * 4 * 768 * worker.footprint.token_bytes + IN_FLIGHT


@pytest.mark.parametrize("kind", ["full", "recurrent", "recurrent-experts"])
def test_an_idle_device_starts_on_a_pass_before_all_of_it_is_built(tiny_model, kind):
    def share_started(build):
        with step_counts.counting() as building:
            logits = build(network.scratch_cache(0).stacks[0])
        with step_counts.counting() as afterwards:
            mx.eval(logits)
        return building.primitives / (building.primitives + afterwards.primitives)

    with Worker(tiny_model(kind, num_hidden_layers=12)) as worker:
        network = worker.service.model.network
        assert share_started(lambda stack: network.forward(mx.array([[1, 2, 3]]), stack, True)) > 0.6
        assert share_started(lambda stack: network.prefill([[1]], stack)) > 0.6
        ahead = share_started(lambda stack: network.forward(mx.array([[1]]), stack))
        assert ahead > 0.6 if "experts" in kind else ahead < 0.2


def test_an_undo_is_built_only_when_its_layer_is_next_reached():
    stack, masks = Stack([RecurrentState([mx.zeros((1, 4))])], [0]), []
    (layer,) = stack.open(3, tentative=True)
    layer.allow_undo(
        lambda mask: masks.append((mask.tolist(), layer.lengths.tolist(), layer.cache[0].sum().item()))
    )
    layer.cache[0] = mx.ones((1, 4))
    stack.commit([2])
    stack.open(5, counts=[4])
    assert not masks
    layer.arrays()
    assert masks == [([[True, True, False]], [2], 0)] and layer.lengths.tolist() == [4]


def test_a_cache_that_is_dropped_before_its_undo_is_freed_at_once(tiny_model):
    with Worker(tiny_model("recurrent")) as worker:
        network = worker.service.model.network
        stack = network.scratch_cache(0).stacks[0]
        network.forward(mx.array([[1, 2, 3]]), stack, tentative=True)
        stack.commit([2])
        layers = [weakref.ref(layer) for layer in stack.layers]
        del stack
        assert not any(layer() is not None for layer in layers)
