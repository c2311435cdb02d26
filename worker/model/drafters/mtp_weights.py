"""The layouts in which MTP heads are published, each brought to the names of `MtpModule`."""

from pathlib import Path
from typing import Any

import mlx.core as mx

from ....protocol.drafters import NEXTN_TYPES, QWEN_TYPES, head_prefix
from ..weights import Weights, read_weights, renamed

_EXPERTS = "layers.0.mlp.experts"
_STACKED_EXPERTS = "layers.0.mlp.switch_mlp"
# GLM's and DeepSeek's head is first named as their first layer, so that their own `sanitize` converts it.
_AS_FIRST_LAYER = {
    r"^(model\.)?(mtp_block\.)?": "",
    # Copies of the model's own embeddings and output layer, and a table that is computed.
    r"^(embed_tokens|lm_head|shared_head\.head)\.|rotary_emb\.": None,
    r"^": "model.layers.0.",
}
_FROM_FIRST_LAYER = {
    r"^model\.layers\.0\.enorm": "pre_fc_norm_embedding",
    r"^model\.layers\.0\.hnorm": "pre_fc_norm_hidden",
    r"^model\.layers\.0\.eh_proj": "fc",
    r"^model\.layers\.0\.shared_head[._]norm": "norm",
    r"^model\.": "",
}
_LEAST_WHOLE_INPUT_NORM, _LEAST_WHOLE_LAYER_NORM, _LEAST_WHOLE_LATER_NORM = 0.15, 0.5, 0.95
_QUERY_NORM = "layers.0.self_attn.q_norm.weight"
_LATER_NORMS = (_QUERY_NORM, "layers.0.self_attn.k_norm.weight", "layers.0.post_attention_layernorm.weight")


def read_head(files: list[Path], config: dict[str, Any], model: Any) -> Weights:
    """`config` and `model` are those of the language model that it drafts for."""
    if (model_type := config.get("model_type")) not in (*QWEN_TYPES, *NEXTN_TYPES):
        raise ValueError(f"mlxd runs no MTP head for the architecture {model_type}")
    prefix, weights = head_prefix(config), read_weights(files)
    # Files that hold only a head may use no prefix.
    if own := {name[found.end() :]: each for name, each in weights.items() if (found := prefix.match(name))}:
        weights = own
    elif not any(name.endswith(("pre_fc_norm_hidden.weight", "hnorm.weight")) for name in weights):
        raise ValueError("it holds no MTP head")
    if model_type in QWEN_TYPES:
        return _shift_missed_norms(_shift_norms(_stack_experts(weights)))
    return renamed(model.sanitize(renamed(weights, _AS_FIRST_LAYER)), _FROM_FIRST_LAYER)


def _stack_experts(weights: Weights) -> Weights:
    if f"{_EXPERTS}.gate_up_proj" in weights:
        gate, up = map(mx.contiguous, mx.split(weights.pop(f"{_EXPERTS}.gate_up_proj"), 2, axis=-2))
        parts = {"gate": gate, "up": up, "down": weights.pop(f"{_EXPERTS}.down_proj")}
        return weights | {f"{_STACKED_EXPERTS}.{name}_proj.weight": part for name, part in parts.items()}
    for suffix in [
        name.removeprefix(f"{_EXPERTS}.0.") for name in weights if name.startswith(f"{_EXPERTS}.0.")
    ]:
        experts = []
        while (expert := weights.pop(f"{_EXPERTS}.{len(experts)}.{suffix}", None)) is not None:
            experts.append(expert)
        weights[f"{_STACKED_EXPERTS}.{suffix}"] = mx.stack(experts)
    return weights


def _shift_norms(weights: Weights) -> Weights:
    """Original checkpoints store each norm's weight minus one, and converted ones store it whole.

    Nothing in a file says which, and some converters shift the decoder layer's norms and not the others, or
    the reverse. So each group is judged by a member whose size tells. In released heads the two norms before
    `fc` average from 0.27 to 0.56, and the layer's first norm about 1.
    """

    def is_whole(names: list[str], least: float) -> bool:
        return bool(_mean(*(weights[f"{name}.weight"] for name in names)) > least)

    outer = is_whole(["pre_fc_norm_embedding", "pre_fc_norm_hidden"], _LEAST_WHOLE_INPUT_NORM)
    inner = is_whole(["layers.0.input_layernorm"], _LEAST_WHOLE_LAYER_NORM)
    return {
        name: weight + 1
        if "norm" in name and weight.ndim == 1 and not (inner if name.startswith("layers.") else outer)
        else weight
        for name, weight in weights.items()
    }


def _shift_missed_norms(weights: Weights) -> Weights:
    """Early oQ conversions shifted only the norms that average under 0.5, and so never the last one.

    The queries' norm gives them away: in released heads it averages about 1.75, and they leave it at 0.75.
    """
    missed = [name for name in _LATER_NORMS if _mean(weights[name]) < _LEAST_WHOLE_LATER_NORM]
    if _QUERY_NORM not in missed:
        return weights
    return weights | {name: weights[name] + 1 for name in (*missed, "norm.weight")}


def _mean(*weights: mx.array) -> mx.array:
    return mx.concatenate(list(weights)).astype(mx.float32).mean()
