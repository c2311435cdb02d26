"""How each family of encoders spells its config and its weights. The network itself is in `encoder.py`."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ....protocol.model_config import first_position
from ...model.activations import ACTIVATIONS
from .recipe import Config


@dataclass(frozen=True)
class LayerArgs:
    rope_base: float | None = None
    reach: int | None = None  # how far a token sees to either side


@dataclass(frozen=True)
class EncoderArgs:
    """The defaults are BERT's."""

    family: str
    vocabulary: int
    width: int
    heads: int
    mlp_width: int
    layers: tuple[LayerArgs, ...]
    labels: int  # of the classifier; an embedder has none
    activation: str
    norm_eps: float
    positions: int = 0  # the size of the table, which rotary families lack
    first_position: int = 0
    segments: int = 0
    distance_buckets: int = 0
    gated: bool = False
    pre_norm: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    pooler_bias: bool = True
    pooler_activation: str | None = None  # in place of tanh, and followed by a norm
    classifies_mean: bool = False  # in place of the first token

    def __post_init__(self) -> None:
        for activation in filter(None, (self.activation, self.pooler_activation)):
            if activation not in ACTIVATIONS:
                raise ValueError(f"the activation {activation!r} is not supported")

    @staticmethod
    def from_dict(config: Config) -> "EncoderArgs":
        read = {"modernbert": _modernbert, "nomic_bert": _nomic}.get(config["model_type"], _bert)
        return read(config)


def _shape(config: Config) -> dict[str, Any]:
    return {
        "family": config["model_type"],
        "vocabulary": config["vocab_size"],
        "width": config["hidden_size"],
        "heads": config["num_attention_heads"],
        "mlp_width": config["intermediate_size"],
        "labels": config["labels"],
    }


def _require(config: Config, **expected: Any) -> None:
    """Refuses the variants of a family that the network would compute wrongly."""
    for key, value in expected.items():
        if config.get(key) is not None and config[key] != value:
            raise ValueError(f"{config['model_type']} with {key} = {config[key]!r} is not supported")


def _rope_base(rope: Config | None, default: float) -> float:
    """Dynamic scaling starts past the trained length, which is the most that is served."""
    kind = (rope or {}).get("rope_type") or (rope or {}).get("type") or "default"
    if kind not in ("default", "dynamic"):
        raise ValueError(f"an encoder with {kind} RoPE scaling is not supported")
    return (rope or {}).get("rope_theta", default)


def _bert(config: Config) -> EncoderArgs:
    _require(config, position_embedding_type="absolute")
    mpnet = config["model_type"] == "mpnet"
    return EncoderArgs(
        **_shape(config),
        layers=(LayerArgs(),) * config["num_hidden_layers"],
        activation=config.get("hidden_act", "gelu"),
        norm_eps=config.get("layer_norm_eps", 1e-12),
        positions=config["max_position_embeddings"],
        first_position=first_position(config),
        segments=0 if mpnet else config.get("type_vocab_size", 2),
        distance_buckets=config.get("relative_attention_num_buckets", 32) if mpnet else 0,
    )


def _nomic(config: Config) -> EncoderArgs:
    _require(config, activation_function="swiglu", moe_every_n_layers=0, prenorm=False, causal=False)
    _require(config, rotary_emb_fraction=1, rotary_emb_interleaved=False, use_rms_norm=False)
    config = {ours: config[theirs] for theirs, ours in _GPT2_KEYS.items() if theirs in config} | config
    base = _rope_base(config.get("rope_parameters"), config.get("rotary_emb_base", 1000))
    return EncoderArgs(
        **_shape(config),
        layers=(LayerArgs(base),) * config["num_hidden_layers"],
        activation=config.get("hidden_act", "silu"),
        norm_eps=config.get("layer_norm_eps", 1e-12),
        segments=config.get("type_vocab_size", 2),
        gated=True,
        attention_bias=config.get("qkv_proj_bias", False),
        mlp_bias=config.get("mlp_fc1_bias", False),
    )


def _modernbert(config: Config) -> EncoderArgs:
    def rope_base(layer_type: str, older_key: str, default: float) -> float:
        rope = (config.get("rope_parameters") or {}).get(layer_type) or config.get("rope_scaling")
        return _rope_base(rope, config.get(older_key) or default)

    full = LayerArgs(rope_base("full_attention", "global_rope_theta", 160_000))
    local_base = rope_base("sliding_attention", "local_rope_theta", 10_000)
    local = LayerArgs(local_base, config.get("local_attention", 128) // 2)
    period = config.get("global_attn_every_n_layers", 3)
    is_full = [kind == "full_attention" for kind in config.get("layer_types") or ()]
    is_full = is_full or [depth % period == 0 for depth in range(config["num_hidden_layers"])]
    return EncoderArgs(
        **_shape(config),
        layers=tuple(full if sees_all else local for sees_all in is_full),
        activation=config.get("hidden_activation", "gelu"),
        norm_eps=config.get("norm_eps", 1e-5),
        gated=True,
        pre_norm=True,
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        norm_bias=config.get("norm_bias", False),
        pooler_bias=config.get("classifier_bias", False),
        pooler_activation=config.get("classifier_activation", "gelu"),
        classifies_mean=config.get("classifier_pooling") == "mean",
    )


_GPT2_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
}

# From the names in a checkpoint to the names here, in order. A `+` joins the parts of a fused matrix.
_BERT_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "embeddings.LayerNorm": "norm",
    "embeddings.word_embeddings": "words",
    "embeddings.position_embeddings": "places",
    "embeddings.token_type_embeddings": "segments",
    "encoder.layer.": "layers.",
    "attention.self.": "",
    "attention.output.dense": "merge",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "up",
    "output.dense": "down",
    "output.LayerNorm": "mlp_norm",
    "classifier.dense": "pooler",
    "classifier.out_proj": "classifier",
    "pooler.dense": "pooler",
}
_OWN_NAMES = {
    "mpnet": {
        "attention.attn.q": "query",
        "attention.attn.k": "key",
        "attention.attn.v": "value",
        "attention.attn.o": "merge",
        "attention.LayerNorm": "attention_norm",
        "encoder.relative_attention_bias": "distances",
    },
    "nomic_bert": {
        "emb_ln": "norm",
        "encoder.layers": "layers",
        "attn.Wqkv": "query+key+value",
        "attn.out_proj": "merge",
        "mlp.fc11": "up",
        "mlp.fc12": "gate",
        "mlp.fc2": "down",
        "norm1": "attention_norm",
        "norm2": "mlp_norm",
    },
    "modernbert": {
        "embeddings.tok_embeddings": "words",
        "embeddings.norm": "norm",
        "attn_norm": "attention_norm",
        "attn.Wqkv": "query+key+value",
        "attn.Wo": "merge",
        "mlp.Wi": "gate+up",
        "mlp.Wo": "down",
        "head.dense": "pooler",
        "head.norm": "pooler_norm",
    },
}
_TRUNKS = ("bert", "model", "mpnet", "nomic_bert", "roberta")


def renamed(family: str, weights: dict[str, mx.array]) -> dict[str, mx.array]:
    names = _OWN_NAMES.get(family, {}) | _BERT_NAMES
    ours: dict[str, mx.array] = {}
    for name, weight in weights.items():
        if name.partition(".")[0] in _TRUNKS:
            name = name.partition(".")[2]
        if name.startswith("pooler.") and "classifier.dense.weight" in weights:
            continue  # RoBERTa's classifier brings a pooler of its own
        for theirs, replacement in names.items():
            name = name.replace(theirs, replacement)
        fused = next((step for step in name.split(".") if "+" in step), None)
        if fused is None:
            ours[name] = weight
        else:
            parts = fused.split("+")
            for part, rows in zip(parts, mx.split(weight, len(parts)), strict=True):
                ours[name.replace(fused, part)] = rows
    return ours
