"""Joined experts and absorbed latent attention give the model's own results, and cost what is counted."""

import random

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from mlxd.protocol.commands import Load
from mlxd.worker.model import loading
from mlxd.worker.model.hooks import experts, latent
from mlxd.worker.model.hooks.parts import ModelParts, is_expert_block
from mlxd.worker.model.measure import nbytes
from support import tiny
from support.worker import random_tokens

SPARSE = {"model_type": "deepseek_v32", "index_topk": 6, "index_n_heads": 2, "index_head_dim": 32}


def are_joined(module):
    return {"gate_up_proj" in block for block in module.modules() if is_expert_block(block)}


@pytest.mark.parametrize(
    ("kind", "options"),
    [("sinks", {}), ("recurrent-experts", {"bits": 4}), ("latent", {"bits": 8}), ("latent", SPARSE)],
)
def test_the_fused_model_gives_mlx_lms_own_logits(tiny_model, kind, options):
    folder = tiny_model(kind, **options)
    model, module = loading.load(Load(str(folder))), load_model(folder)[0]
    assert are_joined(model.network.module) == {True}
    assert (model.spec.footprint.absorbed_width > 24) == (kind == "latent")
    assert model.spec.footprint.weight_bytes == nbytes(module.parameters())
    stack, cache, rng = model.network.scratch_cache(0).stacks[0], make_prompt_cache(module), random.Random(0)
    for width in (40, 5, 1):  # with experts in order and not; expanded, absorbed, and mlx-lm's own absorbed
        tokens = mx.array([random_tokens(rng, width)])
        assert mx.allclose(model.network.forward(tokens, stack), module(tokens, cache=cache), atol=2e-3)
        stack.commit([width])


def test_a_saving_that_changes_the_results_is_left_off(tiny_model, monkeypatch):
    joined, absorbed = experts._join, latent._absorbed

    def swapped(block):
        activation, wrong = block.activation, joined(block)
        wrong.activation = lambda up, gate: activation(gate, up)
        return wrong

    def unscaled(attention):
        wrong = absorbed(attention)
        wrong.scale = 1.0
        return wrong

    monkeypatch.setattr(experts, "_join", swapped)
    monkeypatch.setattr(latent, "_absorbed", unscaled)
    model = loading.load(Load(str(tiny_model("latent"))))
    assert (are_joined(model.network.module), model.spec.footprint.absorbed_width) == ({False}, 1)


def test_joining_takes_no_more_memory_than_the_weights(tmp_path):
    folder = tiny.build("sinks", tmp_path, num_hidden_layers=4, num_local_experts=64)
    mx.synchronize()
    mx.reset_peak_memory()
    resident, module = mx.get_active_memory(), load_model(folder, lazy=True)[0]
    experts.join(ModelParts(module))
    assert are_joined(module) == {True}
    assert mx.get_peak_memory() - resident <= nbytes(module.parameters())


def test_a_narrow_pass_does_not_expand_the_latent_cache(tiny_model):
    model = loading.load(Load(str(tiny_model("latent", num_attention_heads=8, v_head_dim=64))))
    network, footprint, context = model.network, model.spec.footprint, 4096
    cache = network.scratch_cache(context + 64)
    (stack,) = cache.stacks
    stack.lengths = [context]
    mx.synchronize()
    mx.reset_peak_memory()
    resident = mx.get_active_memory()
    mx.eval(network.forward(mx.array([[1, 2, 3]]), stack))
    counted = footprint.pass_bytes(1, 3, context, drafts=True)
    assert mx.get_peak_memory() - resident <= counted < footprint.expansion_bytes * context / 4
