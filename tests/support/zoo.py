"""Every architecture of mlx-lm, and those that mlxd takes from mlx-vlm, as a tiny random checkpoint.

Windows and sparse budgets are 8 tokens wide, so short prompts pass them. A new architecture of mlx-lm needs
no entry, unless `COMMON` lacks one of its fields.
"""

import copy
import dataclasses
import importlib
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from .checkpoint import write_metadata
from .tiny import VOCABULARY


def each(value, names):
    return dict.fromkeys(names.split(), value)


SLIDING = ["sliding_attention", "full_attention"] * 2
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
YARN = {
    "type": "yarn",
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "rope_theta": 10000.0,
}
SCALED = YARN | {"llama_4_scaling_beta": 0.1}
BY_TYPE = {"full_attention": ROPE, "sliding_attention": ROPE}
COMMON = (
    each(VOCABULARY, "vocab_size vocab_size_per_layer_input num_vocab")
    | each(128, "hidden_size hidden_dim d_model n_embd model_dim block_dim dim_model_base mamba_d_ssm")
    | each(
        64,
        "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
        " moe_shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size"
        " n_inner block_ff_dim ff_intermediate_size dense_intermediate_size share_expert_dim moe_hidden_size",
    )
    | each(
        32,
        "head_dim global_head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim"
        " index_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_d_state"
        " ssm_state_size state_size kv_channels hidden_size_per_head swa_head_dim swa_v_head_dim o_lora_rank"
        " hidden_size_per_layer_input query_pre_attn_scalar laurel_rank a_low_rank_dim v_low_rank_dim"
        " gate_low_rank_dim decay_low_rank_dim time_step_rank",
    )
    | each(
        8, "sliding_window sliding_window_size attention_window_size window_size loop_window_size index_topk"
    )
    | each(
        4,
        "num_hidden_layers num_layers n_layer n_layers num_transformer_layers num_attention_heads num_heads"
        " n_head n_heads swa_num_attention_heads num_experts n_routed_experts num_local_experts"
        " moe_num_experts"
        " linear_num_value_heads linear_conv_kernel_dim conv_kernel mamba_d_conv conv1d_width mamba_n_heads"
        " mamba_num_heads altup_num_inputs block_multiple_of",
    )
    | each(
        2,
        "num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads num_attention_groups"
        " num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts index_n_heads"
        " linear_num_key_heads full_attention_interval sliding_window_pattern layer_group_size"
        " zero_expert_num"
        " num_kv_shared_layers num_kv_reuse_layers attn_layer_period expert_layer_period conv_window o_groups"
        " cla_share_factor interleave_moe_layer_step n_shared_head dense_attention_every_n_layers",
    )
    | each(
        1,
        "n_shared_experts num_shared_experts num_shared_expert n_group topk_group first_k_dense_replace"
        " decoder_sparse_step moe_layer_freq num_dense_layers group_norm_size n_groups mamba_n_groups"
        " attn_layer_offset expert_layer_offset mamba_expand",
    )
    | each(
        1.0,
        "routed_scaling_factor logits_scaling embedding_multiplier residual_multiplier scale_depth"
        " scale_emb output_multiplier block_ffn_dim_multiplier altup_coef_clip",
    )
    | each(1e-5, "rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps post_norm_eps")
    | each(10000.0, "rope_theta swa_rope_theta rope_local_base_freq rotary_emb_base")
    | each(4096, "max_position_embeddings n_positions n_ctx model_max_length block_size")
    | each(
        False,
        "tie_word_embeddings attention_bias mlp_bias use_bias conv_bias mamba_proj_bias use_qkv_bias"
        " block_auto_adjust_ff_dim post_norm add_full_attention_sink_bias use_cla",
    )
    | each(
        True,
        "norm_topk_prob use_qk_norm qk_norm use_conv_bias mamba_conv_bias use_expert_bias"
        " linear_allow_neg_eigval add_swa_attention_sink_bias mla_scale_q_lora mla_scale_kv_lora"
        " altup_correct_scale use_mixed_mlp_moe",
    )
    | {
        "partial_rotary_factor": 0.5,
        "rotary_pct": 0.5,
        "rotary_dim": 16,
        "conv_L_cache": 3,
        "mlp_only_layers": [],
        "attention_multiplier": 0.2,
        "attention_chunk_size": 16,
        "topk_method": "noaux_tc",
        "altup_active_idx": 0,
        "scoring_func": "sigmoid",
        "final_logit_softcapping": 30.0,
        "logits_soft_cap": 30.0,
        "gegelu_limit": 20.0,
        "attention_method": "MLA",
        "zero_expert_type": "identity",
    }
)
REQUIRED = {"rope_scaling": None, "layer_types": SLIDING, "rope_parameters": ROPE, "rope_traditional": False}
KDA = {
    "linear_attn_config": {
        "num_heads": 2,
        "head_dim": 32,
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "short_conv_kernel_size": 4,
    }
}
CONV = {"layer_types": ["conv", "full_attention"] * 2}
ALPHA = {"rope_scaling": {"alpha": 1000.0, "factor": 1.0, "type": "dynamic"}}
MHA = {"num_key_value_heads": 4}
INDEXER = {"index_head_dim": 64, "index_n_heads": 32}  # with few heads, many keys tie at a score of zero
BLOCK = {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}}
NO_ATTENTION = {"attention": {"no_op": True}, "ffn": {"ffn_mult": 1.0}}
# `text` names the architecture in `text_config`. A name after a colon is a variant.
SPECIAL = {
    "baichuan_m1": {"sliding_window_layers": [0, 2]},
    "afmoe": {"layer_types": SLIDING},
    "bailing_moe_v3": {"model_type": "bailing_hybrid", "architectures": ["BailingMoeV3ForCausalLM"]},
    "bailing_hybrid": MHA,
    "bailing_moe_linear": MHA,
    "phi": MHA,
    "qwen": MHA,
    "youtu_llm": MHA,
    "minicpm3": MHA | {"rope_scaling": {"long_factor": [1.0] * 16, "short_factor": [1.0] * 16}},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000},
    },
    "deepseek_v2": MHA | {"rope_scaling": YARN, "topk_method": "greedy"},
    "deepseek_v3": {"rope_scaling": YARN},
    "deepseek_v32": INDEXER,
    "glm_moe_dsa": INDEXER,
    "deepseek_v41": INDEXER
    | {
        "head_dim": 64,
        "compress_ratios": [0, 2, 2, 1],
        "scoring_func": "sqrtsoftplus",
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3],
    },
    "exaone4": {"sliding_window_pattern": "LLGL"},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "gear": {"layer_types": ["sliding_attention", "conv_mixer", "sliding_attention", "full_attention"]},
    "gemma3": {"text": "gemma3_text"},
    "gemma4": {"text": "gemma4_text"},
    "gemma3n": {"text": "gemma3n", "activation_sparsity_pattern": [0.5, 0.5, 0.0, 0.0]},
    "gemma4_text:moe": {
        "enable_moe_block": True,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "global_head_dim": 64,
    },
    "gemma4:unified": {"model_type": "gemma4_unified", "text": "gemma4_text"},
    "gpt2": MHA,
    "gpt_neox": MHA,
    "gpt_bigcode": {"num_key_value_heads": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "granitemoehybrid:nope": {
        "layer_types": ["mamba", "attention"] * 2,
        "position_embedding_type": "nope",
        "num_local_experts": 0,
    },
    "hunyuan": ALPHA,
    "hunyuan:cla": ALPHA | {"use_cla": True},
    "kimi_k25": {"text": "deepseek_v3"},
    "kimi_vl": {"text": "deepseek_v3"} | MHA,
    "kimi_k3": {"text": "kimi_linear", "attn_res_block_size": 2} | KDA,
    "kimi_linear": KDA,
    "laguna": {
        "layer_types": SLIDING[::-1],
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        "num_attention_heads_per_layer": [4, 6, 4, 6],
        "rope_parameters": BY_TYPE,
    },
    "lfm2": CONV,
    "lfm2_moe": CONV,
    "lfm2-vl": {"text": "lfm2"} | CONV,
    "llama:sliding": {"layer_types": SLIDING},
    "llama:dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "llama4": {"text": "llama4", "num_experts_per_tok": 1, "floor_scale": 16},
    "llama4_text": {"no_rope_layers": [0, 0, 1, 1]},
    "longcat_flash_ngram": {"ngram_vocab_size_ratio": 2},
    "mamba:falcon": {"model_type": "falcon_mamba"},
    "mamba2": {"time_step_limit": [0.0, 100.0], "intermediate_size": 128},
    "mellum": {"rope_parameters": BY_TYPE},
    "spark2_5": {"rope_parameters": BY_TYPE, "layer_types": SLIDING},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1, 0, 1], "moe_layer_freq": [0, 1, 1, 1]},
    "minimax_m3_vl": {
        "text": "minimax_m3",
        "moe_layer_freq": [0, 1, 1, 1],
        "index_block_size": 4,
        "index_topk_blocks": 2,
        "sparse_attention_freq": [0, 1, 1, 1],
    },
    "ministral3": {"rope_parameters": SCALED, "sliding_window": None},
    "mistral3": {"text": "ministral3", "rope_parameters": SCALED, "sliding_window": None},
    "mistral3:small": {"text": "llama"},
    "mistral4": {"rope_parameters": SCALED},
    "nanbeige:loops": {"num_loops": 2},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {"block_configs": [BLOCK, NO_ATTENTION, BLOCK, BLOCK]},
    "nemotron_h": {"hybrid_override_pattern": "M*EM"},
    "nemotron_h:dense": {"hybrid_override_pattern": "M-*M"},
    "nemotron_h:latent": {"hybrid_override_pattern": "ME*E", "moe_latent_size": 64},
    "olmo_hybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "openelm": {
        "ffn_dim_divisor": 32,
        "num_query_heads": [4, 4, 6, 6],
        "num_kv_heads": [2, 2, 3, 3],
        "ffn_multipliers": [1.0] * 4,
    },
    "phi3:longrope": {
        "original_max_position_embeddings": 32,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "longrope", "long_factor": [2.0] * 8, "short_factor": [1.0] * 8},
    },
    "phimoe": {
        "rope_scaling": {
            "type": "longrope",
            "long_factor": [2.0] * 16,
            "short_factor": [1.0] * 16,
            "long_mscale": 1.2,
            "short_mscale": 1.2,
        }
    },
    "pixtral": {"text": "llama"},
    "qwen2_vl": {"text": "qwen2"},
    "qwen3_vl": {"text": "qwen3"},
    "qwen3_vl_moe": {"text": "qwen3_moe"},
    "qwen3_5": {"text": "qwen3_5_text", "num_experts": 0},
    "qwen3_5_moe": {"text": "qwen3_5_moe_text"},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "step3p5": {"layer_types": SLIDING[::-1], "moe_layers_enum": "1,2,3"},
}
SKIPPED = {
    "phi3small": "it writes to fixed token ids past a tiny vocabulary",
    "olmo": "needs ai2-olmo",
    "bitnet": "Metal only",
    "muse_spark": "Metal only",
    "prism_hadamard_qwen35": "needs a packed checkpoint",
}
# mlx-vlm's, with the keys of their language model.
MLX_VLM = {
    "deepseek_v4": INDEXER
    | {
        "compress_ratios": [0, 4, 128, 4],
        "num_key_value_heads": 1,
        "head_dim": 64,
        "num_hash_layers": 1,
        "scoring_func": "sqrtsoftplus",
    },
    "glm5_next": INDEXER
    | MHA
    | {
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "linear_num_heads": 2,
        "linear_head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "pad_token_id": 0,
    },
    "inkling2": {
        "unpadded_vocab_size": VOCABULARY,
        "local_layer_ids": [0, 2],
        "rel_extent": 16,
        "n_layers_per_attn_res_block": 2,
        "n_shared_experts": 0,
    },
    "qwen4_exp": {
        "hc_lowrank": 16,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 64,
        "split_ngram_parts": 2,
        "indexer_n_heads": 32,
        "indexer_head_dim": 32,
        "indexer_budget": 8,
        "eos_token_id": VOCABULARY - 1,
        "rope_parameters": {
            "type": "default",
            "mrope_section": [2, 1, 1],
            "rope_theta": 10000,
            "partial_rotary_factor": 0.25,
        },
    },
}
MLX_VLM["inkling2:loop"] = MLX_VLM["inkling2"] | {
    "loop_config": {"core_start": 2, "core_end": 4, "num_passes": 2, "gate_rank": 8}
}
# The library's loop disagrees with its own single pass over the same tokens, so that pass is the judge.
ONE_PASS = {
    "deepseek_v4": "its compressor forgets the last group between passes",
    "plamo3": "its cache is one token narrower than its window",
}
LOOSE = {"deepseek_v41": 0.1}  # it rounds its keys to 4 and 8 bits, which magnifies any other rounding
TOWER = (
    each(32, "hidden_size intermediate_size projection_intermediate_size projection_hidden_dim")
    | each(1, "depth num_hidden_layers num_heads num_attention_heads")
    | {"out_hidden_size": 128}
)


def architectures() -> list[str]:
    files = Path(mlx_lm.models.__path__[0]).glob("*.py")
    return [file.stem for file in files if "\nclass Model(" in file.read_text(encoding="utf-8")]


def _known_fields(*modules: str) -> dict:
    """A value for each field of these modules' configs that the tables know."""
    classes = [each for name in modules for each in vars(importlib.import_module(name)).values()]
    fields = [
        field
        for each in classes
        if isinstance(each, type)
        and dataclasses.is_dataclass(each)
        and not each.__name__.startswith("Vision")
        for field in dataclasses.fields(each)
    ]
    required = {
        field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING
    }
    known = COMMON | {name: value for name, value in REQUIRED.items() if name in required}
    return {field.name: known[field.name] for field in fields if field.name in known}


def make_config(name: str) -> dict:
    if name in MLX_VLM:
        base = name.partition(":")[0]
        text = _known_fields(f"mlx_vlm.models.{base}.config") | MLX_VLM[name] | {"model_type": base}
        nested = {"model_type": name.replace(":", "_"), "text_config": text, "vision_config": TOWER}
        return text if name == "deepseek_v4" else nested
    base, special = name.partition(":")[0], dict(SPECIAL.get(name, {}))
    text, top = special.pop("text", None), {"model_type": special.pop("model_type", base)}
    inner = text if text in architectures() else "qwen3_5" if "qwen3_5" in (text or "") else base
    config = _known_fields(f"mlx_lm.models.{base}", f"mlx_lm.models.{inner}") | special
    return top | (
        {"vocab_size": VOCABULARY, "text_config": config | {"model_type": text}} if text else config
    )


def names() -> list[str]:
    return sorted({*architectures(), *SPECIAL, *MLX_VLM} - SKIPPED.keys())


def build(name: str, folder: Path, family="qwen3", template=None, **overrides) -> Path:
    """`overrides` go to the config of the language model."""
    if name in MLX_VLM:
        pytest.importorskip("mlx_vlm", reason="the vlm extra is not installed")
    config = make_config(name)
    config.get("text_config", config).update(overrides)
    mx.random.seed(0)
    if name in MLX_VLM:
        package = importlib.import_module(f"mlx_vlm.models.{name.partition(':')[0]}")
        module = package.Model(package.ModelConfig.from_dict(copy.deepcopy(config)))
    else:
        package = importlib.import_module(f"mlx_lm.models.{name.partition(':')[0]}")
        module = package.Model(package.ModelArgs.from_dict(copy.deepcopy(config)))
    weights = dict(tree_flatten(module.parameters()))
    for key, weight in weights.items():
        if mx.issubdtype(weight.dtype, mx.floating) and weight.ndim > 1 and "A_log" not in key:
            scale = 0.4 if "conv" in key.rpartition(".")[0][-8:] else 0.1
            weights[key] = mx.random.normal(weight.shape) * scale
    write_metadata(folder, config, family, VOCABULARY, template)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


class Library:
    """The library's own model and caches, to judge by."""

    def __init__(self, name: str, folder: Path) -> None:
        if name in MLX_VLM:
            self._module = importlib.import_module("mlx_vlm.utils").load_model(folder).language_model
        else:
            self._module = load_model(folder)[0]
        self._one_pass, self.tolerance = name in ONE_PASS, LOOSE.get(name, 2e-3)

    def logprobs(self, prompt: list[int], reply: list[int]) -> mx.array:
        """Of every token, before each of the reply's."""
        cache = make_prompt_cache(self._module)
        passes = [prompt + reply] if self._one_pass else [prompt, *([token] for token in reply)]
        outputs = [self._module(mx.array([tokens]), cache=cache) for tokens in passes]
        logits = mx.concatenate([getattr(each, "logits", each)[0] for each in outputs])[len(prompt) - 1 : -1]
        return logits - mx.logsumexp(logits, axis=1, keepdims=True)
