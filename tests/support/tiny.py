"""Tiny checkpoints with random weights, one for each kind of cache, and mlx-lm's plain loop to judge by."""

import importlib
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import load_model

from mlxd.worker.model.drafters.mtp import MtpModule

from .checkpoint import write_metadata

VOCABULARY = 320
FIRST_MARKER = VOCABULARY - 9
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_WINDOW = {"sliding_window": 8, "sliding_window_pattern": 2}
_QWEN3_5 = {
    "model_type": "qwen3_5",
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_NEXTN = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_shared_experts": 1}
_LATENT = dict.fromkeys(
    ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 32
)
KINDS = {
    "full": {"model_type": "llama"},
    "window": {"model_type": "gemma3_text", **_WINDOW},
    "shared-window": {
        "model_type": "gemma4_text",
        **_WINDOW,
        "num_hidden_layers": 4,
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 0,
    },
    "sinks": {"model_type": "gpt_oss", "sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "recurrent": _QWEN3_5,
    "recurrent-experts": _QWEN3_5
    | _EXPERTS
    | {"model_type": "qwen3_5_moe", "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "latent": _NEXTN | _LATENT | {"model_type": "glm4_moe_lite", "first_k_dense_replace": 1},
    # Recurrent, but with no way to undo a draft.
    "mamba": {
        "model_type": "mamba",
        "state_size": 8,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 4,
    },
    # It treats the first token apart, so a state of zeros is not a fresh one.
    "opaque": {
        "model_type": "recurrent_gemma",
        "block_types": ["recurrent", "attention"],
        "attention_bias": False,
        "attention_window_size": 8,
        "conv1d_width": 4,
        "logits_soft_cap": 30.0,
        "rope_theta": 10000.0,
    },
}
# Overrides of "full".
NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "n_groups": 1}
NEMOTRON |= {"mamba_num_heads": 2, "mamba_head_dim": 32, "ssm_state_size": 32, "conv_kernel": 4}
NEMOTRON |= {"layer_norm_epsilon": 1e-5, "use_conv_bias": True}
NEMOTRON |= dict.fromkeys(("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"), False)
NEMOTRON |= {"rope_theta": 10000.0, "max_position_embeddings": 512}
PLAMO3 = {"model_type": "plamo3", **_WINDOW}


def _module(config: dict) -> nn.Module:
    architecture = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    return architecture.Model(architecture.ModelArgs.from_dict(config))


def lively(module: nn.Module) -> dict[str, mx.array]:
    """Weights large enough that every token of the context changes the reply."""
    return {
        name: mx.random.normal(weight.shape) * 0.2 if weight.ndim > 1 else weight
        for name, weight in tree_flatten(module.parameters())
    }


def build(kind: str, folder: Path, *, seed=0, mtp=False, bits=None, family="qwen3", **overrides) -> Path:
    config = _COMMON | KINDS[kind] | overrides
    mx.random.seed(seed)
    modules = {"": _module(config)}
    if mtp:
        modules["mtp."] = MtpModule(modules[""].language_model)
    weights = {}
    for prefix, module in modules.items():
        module.load_weights(list(lively(module).items()))
        if bits:
            nn.quantize(module, 32, bits)
            config["quantization"] = {"group_size": 32, "bits": bits}
        weights |= {prefix + name: weight for name, weight in tree_flatten(module.parameters())}
    write_metadata(folder, config, family, config["vocab_size"])
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def plain_greedy(folder: Path, prompts: list[list[int]], count: int, adapter=None) -> list[list[int]]:
    """`count` ordinary tokens after each prompt, from mlx-lm's own model and caches, one at a time."""
    module, _ = load_model(folder)
    if adapter:
        load_adapters(module, adapter).eval()
    replies = []
    for prompt in prompts:
        cache, reply = make_prompt_cache(module), []
        while len(reply) < count:
            logits = module(mx.array([reply[-1:] or prompt]), cache=cache)
            reply.append(mx.argmax(logits[0, -1, :FIRST_MARKER]).item())
        replies.append(reply)
    return replies
