"""Tiny drafters in the layouts that they are published in: with random weights, or built to be right."""

import json
import string
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from mlxd.worker.model.drafters.assistant import AssistantModule
from mlxd.worker.model.drafters.dflash import DFlashModule
from mlxd.worker.model.drafters.mtp import MtpModule

from . import tiny

THOUGHT, ANSWER = string.ascii_uppercase, string.digits + "!#$%&()*+,-/:;=?@[]^{}"
_NEXTN_NAMES = {
    "pre_fc_norm_embedding.": "model.enorm.",
    "pre_fc_norm_hidden.": "model.hnorm.",
    "fc.": "model.eh_proj.",
    "layers.0.": "model.mtp_block.",
    "norm.": "model.shared_head_norm.",
}


def _config(model: Path) -> dict:
    config = json.loads((model / "config.json").read_text())
    return config.get("text_config", {}) | {key: config[key] for key in config if key != "text_config"}


def _save(folder: Path, config: dict, module: nn.Module, bits: int | None, names=None) -> Path:
    mx.random.seed(1)
    module.load_weights(list(tiny.lively(module).items()))
    if bits:
        nn.quantize(module, 32, bits)
        config = config | {"quantization": {"group_size": 32, "bits": bits}}
    weights = dict(tree_flatten(module.parameters()))
    for old, new in (names or {}).items():
        weights = {new + name[len(old) :] if name.startswith(old) else name: w for name, w in weights.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def mtp(model: Path, folder: Path, bits=None) -> Path:
    module, config = load_model(model)[0], _config(model)
    qwen = config["model_type"].startswith("qwen3_5")
    own = {"model_type": "qwen3_5_mtp" if qwen else f"{config['model_type']}_mtp", "text_config": config}
    head = MtpModule(getattr(module, "language_model", module))
    return _save(folder, own, head, bits, None if qwen else _NEXTN_NAMES)


def assistant(model: Path, folder: Path, bits=None, **overrides) -> Path:
    text = _config(model) | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": text["hidden_size"]}
    config |= {"text_config": text | {"num_kv_shared_layers": 2}} | overrides
    module = AssistantModule(config)
    if "masked_embedding" in module:
        module.masked_embedding.token_ordering = mx.random.permutation(text["vocab_size"]).astype(mx.int32)
    return _save(folder, config, module, bits)


def dflash(model: Path, folder: Path, bits=None, **overrides) -> Path:
    target = _config(model)
    config = {key: target[key] for key in ("vocab_size", "hidden_size", "max_position_embeddings")} | {
        "model_type": "qwen3",
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 2,
        "num_target_layers": target["num_hidden_layers"],
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rms_norm_eps": 1e-6,
        "rope_theta": 100.0,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 12,
        "block_size": 8,
        "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 1]},
    }
    config |= overrides
    return _save(folder, config, DFlashModule(config | config["dflash_config"]), bits)


def dflash2(model: Path, folder: Path, bits=None, **overrides) -> Path:
    own = {"mask_token_id": 1, "target_layer_ids": [0, 1], "conv_kernel_size": 2, "conv_group_size": 16}
    own |= {"selector_rank": 32, "selector_top_k": 16}
    dflash(model, folder, bits, architectures=["DFlash2DraftModel"], dflash_config=own, **overrides)
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    if not bits:
        weights = {name.replace("codebook.weight", "codebook"): each for name, each in weights.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def reciter(kind: str, folder: Path, **options) -> Path:
    """A model that always thinks THOUGHT and answers ANSWER.

    Each token is one axis of the residual stream, and the output layer maps it to the next.
    """
    tiny.build(kind, folder, **options)
    embed, output = _recital_tables(folder)
    return _rewrite(folder, {"embed_tokens.weight": embed, "lm_head.weight": output, "fc.weight": _NEXT})


# It trusts the hidden state over the embedding, so it is right only if they are paired correctly.
_NEXT = mx.concatenate([0.3 * mx.eye(64), 0.7 * mx.eye(64, k=-1)], axis=1)


def reciting_mtp(model: Path, folder: Path) -> Path:
    return _rewrite(mtp(model, folder), {"fc.weight": _NEXT, "eh_proj.weight": _NEXT})


def reciting_assistant(model: Path, folder: Path) -> Path:
    tables = {"pre_projection.weight": _NEXT, "post_projection.weight": 8 * mx.eye(64)}
    return _rewrite(assistant(model, folder), tables | {"embed_tokens.weight": _recital_tables(model)[1]})


def reciting_dflash(model: Path, folder: Path) -> Path:
    """Each head looks a fixed distance back, into the block or the context, and moves on as many axes."""
    distances = (1, 2, 3, 4)
    shape = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64, "block_size": 5}
    dflash(model, folder, num_hidden_layers=1, layer_types=["full_attention"], **shape)
    angles = [distance * 100.0 ** (-mx.arange(32) / 32) for distance in distances]
    queries = mx.concatenate([part for angle in angles for part in (mx.cos(angle), -mx.sin(angle))])
    keys = mx.tile(mx.arange(64) < 32, 4).astype(mx.float32)
    values = mx.concatenate([mx.eye(64, k=1 - distance) for distance in distances]) * (mx.arange(64) > 0)
    tables = {
        "fc.weight": mx.tile(mx.eye(64), (1, 2)),
        "q_proj.weight": mx.tile(queries[:, None], (1, 64)),
        "k_proj.weight": mx.tile(keys[:, None], (1, 64)),
        "v_proj.weight": values,
        "o_proj.weight": mx.tile(mx.eye(64), (1, 4)),
        "q_norm.weight": mx.full(64, 40.0),
    }
    return _rewrite(folder, tables)


def reciting_dflash2(model: Path, folder: Path) -> Path:
    """Its layers say next to nothing, so a draft is right only if the selector follows the one before it."""
    dflash2(model, folder, num_hidden_layers=1, layer_types=["full_attention"])
    config = json.loads((folder / "config.json").read_text())
    config["dflash_config"] |= {"selector_rank": 64, "selector_top_k": tiny.VOCABULARY}
    config["dflash_config"]["output_multiplier"] = 0.01
    (folder / "config.json").write_text(json.dumps(config))
    embed, output = _recital_tables(model)
    tables = {
        "hidden_projection.weight": mx.tile(mx.eye(64)[:1], (64, 1)),
        "predecessor_codebook": embed,
        "successor_codebook": output,
    }
    return _rewrite(folder, tables)


def _recital_tables(model: Path) -> tuple[mx.array, mx.array]:
    vocabulary = json.loads((model / "tokenizer.json").read_text())
    ids = vocabulary["model"]["vocab"] | {each["content"]: each["id"] for each in vocabulary["added_tokens"]}
    recital = mx.array([ids[piece] for piece in ("<think>", *THOUGHT, "</think>", *ANSWER, "<|im_end|>")])
    axes = mx.eye(64)
    embed, output = mx.repeat(axes[:1], tiny.VOCABULARY, axis=0), mx.zeros((tiny.VOCABULARY, 64))
    embed[recital], output[recital] = axes[1 : len(recital) + 1], 4 * axes[: len(recital)]
    return embed, output


def _rewrite(folder: Path, tables: dict[str, mx.array]) -> Path:
    """Replace the weights whose names end so, and let the layers add little to the residual stream."""
    weights = mx.load(str(folder / "model.safetensors"))
    quiet = ("_proj.weight", "post_attention_layernorm.weight", "post_feedforward_layernorm.weight")
    for name, weight in weights.items():
        replacement = [table for end, table in tables.items() if name.endswith(end)]
        weights[name] = replacement[0] if replacement else weight * 0.02 if name.endswith(quiet) else weight
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder
