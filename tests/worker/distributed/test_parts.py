"""Each architecture's parts, joined by a real ring, give the whole model's logits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mlxd.protocol.commands import Load
from mlxd.protocol.split import Split
from mlxd.worker.distributed.survey import survey
from support import tiny
from support.server import free_port

SHAPE = {"num_hidden_layers": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "rope_theta": 1e4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
QWEN_EXPERTS = EXPERTS | {"decoder_sparse_step": 1, "mlp_only_layers": []}
DELTA = {"linear_num_key_heads": 2, "linear_conv_kernel_dim": 4, "shared_expert_intermediate_size": 64}
GLM = {
    "model_type": "glm4_moe",
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "rope_scaling": None,
}
GLM |= {"use_qk_norm": True, "attention_bias": False, "partial_rotary_factor": 0.5, "norm_topk_prob": True}
SPARSE = {"model_type": "deepseek_v32", "index_topk": 6, "index_n_heads": 2, "index_head_dim": 32}
KIMI = {
    "model_type": "kimi_k3",
    "attn_res_block_size": 2,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
}
KIMI["linear_attn_config"] = {
    "kda_layers": [1, 3],
    "full_attn_layers": [2, 4],
    "num_heads": 2,
    "head_dim": 32,
}
KIMI["linear_attn_config"]["short_conv_kernel_size"] = 4
SHARING = {
    "model_type": "deepseek_v41",
    "o_groups": 2,
    "o_lora_rank": 32,
    "head_dim": 64,
    "sliding_window": 8,
}
SHARING |= {"compress_ratios": [2] * 4, "kv_source_layer_ids": [0, 3], "index_source_layer_ids": [0, 3]}
BOTH = ("pipeline", "tensor")
# name: the arguments of `tiny.build`, and the splits that mlx-lm has for it
USUAL = {
    "llama": ("full", {"tie_word_embeddings": True, "bits": 4}, ("tensor",)),
    "qwen3.5": ("recurrent", DELTA | {"mtp": True, "num_key_value_heads": 1}, BOTH),
    "glm4_moe_lite": ("latent", {}, BOTH),
}
OTHERS = {
    "gpt_oss": ("sinks", {}, ("tensor",)),
    "qwen3": ("full", {"model_type": "qwen3"}, ("tensor",)),
    "qwen3_moe": ("full", QWEN_EXPERTS | {"model_type": "qwen3_moe"}, BOTH),
    "qwen3.5_moe": ("recurrent-experts", DELTA | {"bits": 4}, BOTH),
    "qwen3_next": (
        "recurrent",
        DELTA | QWEN_EXPERTS | {"model_type": "qwen3_next", "partial_rotary_factor": 0.5},
        ("pipeline",),
    ),
    "glm4_moe": ("latent", GLM, BOTH),
    "deepseek_v3": ("latent", {"model_type": "deepseek_v3"}, BOTH),
    "deepseek_v32": ("latent", SPARSE, BOTH),
    "kimi_k3": ("latent", EXPERTS | KIMI, BOTH),
    "deepseek_v41": ("latent", SPARSE | SHARING, BOTH),
}
ARCHITECTURES = USUAL | OTHERS if os.environ.get("MLXD_TEST_SPLITS") == "all" else USUAL
CASES = [(name, split) for name, (*_, splits) in ARCHITECTURES.items() for split in splits]


def sizes_of(folder, ranks):
    return survey(Load(str(folder), split=Split(("a:1",) * (ranks - 1))))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root, cases, surveys = tmp_path_factory.mktemp("parts"), [], {}
    for name, (kind, options, splits) in ARCHITECTURES.items():
        folder = tiny.build(kind, root / name, **SHAPE | options)
        surveys[name] = layer_sizes = sizes_of(folder, 2)
        assert {*splits, *layer_sizes.refusals} == set(BOTH) and not layer_sizes.refusals.keys() & splits, (
            layer_sizes
        )
        assert layer_sizes.tied_layers == ([1, 2] if name == "deepseek_v41" else [])
        cases += [(str(folder), split, layer_sizes.fixed_layers or (1, 3)) for split in splits]
    job, options = json.dumps([[free_port(), free_port()], cases]), {"cwd": Path(tiny.__file__).parents[1]}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "support.rank", str(rank), job], stdout=subprocess.PIPE, **options
        )
        for rank in range(2)
    ]
    try:
        outputs = [map(json.loads, rank.communicate()[0].splitlines()) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return {case: (surveys[case[0]], *facts) for case, *facts in zip(CASES, *outputs, strict=False)}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_parts_give_the_whole_model_s_logits(results, case):
    assert case in results, "a rank crashed"
    layer_sizes, leader, other = results[case]
    assert leader["error"] < 2e-3
    assert leader["drafters"][0] == leader["drafters"][1]
    assert (leader["can_batch"] and other["can_batch"]) == leader["whole"]["can_batch"]
    assert max(leader["weights"], other["weights"]) < leader["whole"]["weights"]
    first_layers = sum(layer_sizes.layers[: (layer_sizes.fixed_layers or (1, 3))[1]])
    expected = layer_sizes.embedding_bytes + (
        layer_sizes.shard_bytes if case[1] == "tensor" else first_layers
    )
    assert other["weights"] == pytest.approx(expected, rel=0.01)


def test_no_rank_queues_work_behind_a_wait_that_may_be_long(results):
    """Metal kills a command buffer that waits 5 s for a collective."""
    _, leader, other = results["glm4_moe_lite", "pipeline"]
    assert (leader["early"], other["early"]) == ([False], [False, False])
    for name in ("llama", "glm4_moe_lite"):
        assert results[name, "tensor"][2]["early"] == [False]


@pytest.mark.parametrize(
    ("kind", "options", "ranks", "cause"),
    [
        ("full", {"num_attention_heads": 9, "num_key_value_heads": 3}, 2, "its 9 heads"),
        ("full", {"num_attention_heads": 4, "num_key_value_heads": 1}, 2, "its 1 heads"),
        ("recurrent", {}, 2, "its 1 heads"),
        ("full", {"num_key_value_heads": 2, "intermediate_size": 96, "bits": 4}, 2, "weights do not divide"),
        ("window", {}, 2, "no tensor split for the architecture gemma3_text"),
    ],
)
def test_what_does_not_divide_is_found_before_a_load(tiny_model, kind, options, ranks, cause):
    assert cause in sizes_of(tiny_model(kind, **options), ranks).refusals["tensor"]
