"""Architectures that use their caches in unusual ways, and what the probe at load lets each of them do."""

import random

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from mlxd.protocol.commands import Load
from mlxd.worker.model import loading
from mlxd.worker.model.network import padded
from support import tiny
from support.worker import Worker, join, random_tokens, raw

ROPE = {"rope_theta": 10000.0, "max_position_embeddings": 512}
MAMBA2 = {"mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 32}
GEMMA2 = {"model_type": "gemma2"}
# Its indexer starts to choose keys after 6 tokens.
DEEPSEEK = {"model_type": "deepseek_v32", "index_topk": 6, "index_n_heads": 2, "index_head_dim": 32}
DEEPSEEK |= dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"), 16)
OLMO = ROPE | tiny.KINDS["recurrent"] | {"model_type": "olmo_hybrid", "linear_conv_kernel_dim": 4}
OLMO |= {"layer_types": ["linear_attention", "full_attention"], "linear_allow_neg_eigval": True}
OLMO |= {"attention_bias": False}


@pytest.mark.parametrize(
    ("config", "can_batch", "can_undo"),
    [
        (GEMMA2, False, True),
        (DEEPSEEK, True, True),
        (MAMBA2 | {"model_type": "falcon_h1"}, True, True),
        (OLMO, True, False),
        (tiny.NEMOTRON, True, True),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_what_the_probe_allows_gives_the_models_own_logits(tmp_path, config, can_batch, can_undo):
    folder, rng = tiny.build("full", tmp_path, **config), random.Random(0)
    model, module = loading.load(Load(str(folder))), load_model(folder)[0]
    network = model.network
    assert (network.opaque, model.spec.can_batch, model.spec.can_undo) == (False, can_batch, can_undo)

    assert model.spec.can_select

    rows = [random_tokens(rng, length) for length in ((12, 5) if can_batch else (12,))]
    batches = [network.scratch_cache(0) for _ in rows]
    for row, batch in zip(rows, batches, strict=True):
        network.prefill([row], batch.stacks[0])
    join(batches)
    (stack,) = batches[0].stacks
    if can_undo:
        network.forward(padded([[1, 2, 3]] * len(rows)), stack, tentative=True)
        stack.commit(keep := [1, 2][: len(rows)])
        rows = [row + [1, 2][:kept] for row, kept in zip(rows, keep, strict=True)]
    for row, logits in zip(rows, network.prefill([[9]] * len(rows), stack), strict=True):
        module(mx.array([row]), cache=(cache := make_prompt_cache(module)))
        assert mx.allclose(logits, module(mx.array([[9]]), cache=cache)[0], atol=1e-3)


def test_rows_that_cannot_share_a_pass_take_turns_and_share_prefixes(tmp_path):
    folder, rng = tiny.build("full", tmp_path, **GEMMA2), random.Random(1)
    prompts = [random_tokens(rng, length) for length in (30, 4)]
    with Worker(folder) as worker:
        outcomes = [worker.submit(raw(prompt, 6)) for prompt in prompts]
        worker.drain()
        again = worker.run(raw(prompts[0], 6))
    assert [outcome.tokens for outcome in outcomes] == tiny.plain_greedy(folder, prompts, 6)
    assert (again.tokens, again.usage.cached_tokens) == (outcomes[0].tokens, 29)
