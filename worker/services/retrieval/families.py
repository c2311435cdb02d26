"""How each family of encoders spells its config and its weights. The network itself is in `encoder.py`."""

import msgspec

from ....protocol.model_config import first_position
from ...model.activations import ACTIVATIONS
from ...model.weights import Weights, renamed
from .recipe import Config


class LayerArgs(msgspec.Struct):
    rope_base: float | None = None
    reach: int | None = None  # how far a token sees to either side


class EncoderArgs(msgspec.Struct):
    """A config under BERT's keys, or ModernBERT's where BERT has none. The defaults are BERT's."""

    vocab_size: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    layers: list[LayerArgs]
    labels: int  # of the classifier; an embedder has none
    max_position_embeddings: int = 0  # the size of the table, which rotary families lack
    first_position: int = 0
    type_vocab_size: int = 2
    distance_buckets: int = 0
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    gated: bool = False
    pre_norm: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    classifier_bias: bool = True
    pooler_activation: str | None = None  # in place of tanh, and followed by a norm
    pooler_mode: str = "cls"  # what the classifier reads

    @classmethod
    def from_dict(cls, config: Config) -> "EncoderArgs":
        translate = {"modernbert": _modernbert, "nomic_bert": _nomic}.get(config["model_type"], _bert)
        args = msgspec.convert(translate(config), cls)
        if unknown := {args.hidden_act, args.pooler_activation} - {None, *ACTIVATIONS}:
            raise ValueError(f"the activation {unknown.pop()!r} is not supported")
        return args


def _common(config: Config) -> Config:
    """Only the keys that all families share. Fine-tunes often keep others that mean nothing to their own."""
    return {key: config[key] for key in _COMMON_KEYS if key in config}


def _require(config: Config, **expected: object) -> None:
    """Refuses the variants of a family that the network would compute wrongly."""
    for key, value in expected.items():
        if config.get(key) is not None and config[key] != value:
            raise ValueError(f"{config['model_type']} with {key} = {config[key]!r} is not supported")


def _rope_base(rope: Config, default: float) -> float:
    """Dynamic scaling starts past the trained length, which is the most that is served."""
    if (kind := rope.get("rope_type") or rope.get("type") or "default") not in ("default", "dynamic"):
        raise ValueError(f"an encoder with {kind} RoPE scaling is not supported")
    return rope.get("rope_theta", default)


def _bert(config: Config) -> Config:
    _require(config, position_embedding_type="absolute")
    ours = _common(config) | {
        "layers": [LayerArgs()] * config["num_hidden_layers"],
        "max_position_embeddings": config["max_position_embeddings"],
        "first_position": first_position(config),
    }
    if config["model_type"] == "mpnet":
        ours |= {"type_vocab_size": 0, "distance_buckets": config.get("relative_attention_num_buckets", 32)}
    return ours


def _nomic(config: Config) -> Config:
    _require(config, activation_function="swiglu", moe_every_n_layers=0, prenorm=False, causal=False)
    _require(config, rotary_emb_fraction=1, rotary_emb_interleaved=False, use_rms_norm=False)
    config = {ours: config[theirs] for theirs, ours in _GPT2_KEYS.items() if theirs in config} | config
    base = _rope_base(config.get("rope_parameters") or {}, config.get("rotary_emb_base", 1000))
    return _common(config) | {
        "layers": [LayerArgs(base)] * config["num_hidden_layers"],
        "hidden_act": config.get("hidden_act", "silu"),
        "gated": True,
        "attention_bias": config.get("qkv_proj_bias", False),
        "mlp_bias": config.get("mlp_fc1_bias", False),
    }


def _modernbert(config: Config) -> Config:
    def rope_base(layer_type: str, older_key: str, default: float) -> float:
        rope = (config.get("rope_parameters") or {}).get(layer_type) or config.get("rope_scaling") or {}
        return _rope_base(rope, config.get(older_key) or default)

    full = LayerArgs(rope_base("full_attention", "global_rope_theta", 160_000))
    local_base = rope_base("sliding_attention", "local_rope_theta", 10_000)
    local = LayerArgs(local_base, config.get("local_attention", 128) // 2)
    period = config.get("global_attn_every_n_layers", 3)
    is_full = [kind == "full_attention" for kind in config.get("layer_types") or ()]
    is_full = is_full or [depth % period == 0 for depth in range(config["num_hidden_layers"])]
    biases = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias")
    return _common(config) | {
        **{key: bool(config.get(key)) for key in biases},
        "layers": [full if sees_all else local for sees_all in is_full],
        "type_vocab_size": 0,
        "hidden_act": config.get("hidden_activation", "gelu"),
        "layer_norm_eps": config.get("norm_eps", 1e-5),
        "gated": True,
        "pre_norm": True,
        "pooler_activation": config.get("classifier_activation", "gelu"),
        "pooler_mode": config.get("classifier_pooling") or "cls",
    }


_COMMON_KEYS = (
    *("vocab_size", "hidden_size", "num_attention_heads", "intermediate_size", "labels"),
    *("type_vocab_size", "hidden_act", "layer_norm_eps"),
)
_GPT2_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
}

# Each part of the network, under all of the families' names.
_NAMES = {
    r"^(bert|model|mpnet|nomic_bert|roberta)\.": "",
    r"^encoder\.layers?\.": "layers.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"embeddings\.(word|tok)_embeddings": "words",
    r"embeddings\.position_embeddings": "places",
    r"embeddings\.token_type_embeddings": "segments",
    r"embeddings\.(LayerNorm|norm)|emb_ln": "norm",
    r"encoder\.relative_attention_bias": "distances",
    r"attention\.(self\.query|attn\.q)": "query",
    r"attention\.(self\.key|attn\.k)": "key",
    r"attention\.(self\.value|attn\.v)": "value",
    r"attn\.Wqkv": "query+key+value",
    r"attention\.(output\.dense|attn\.o)|attn\.(out_proj|Wo)": "merge",
    r"attention\.(output\.)?LayerNorm|attn_norm|norm1": "attention_norm",
    r"intermediate\.dense|mlp\.fc11": "up",
    r"mlp\.fc12": "gate",
    r"mlp\.Wi": "gate+up",
    r"output\.dense|mlp\.(fc2|Wo)": "down",
    r"output\.LayerNorm|norm2": "mlp_norm",
    r"^(pooler|classifier|head)\.dense": "pooler",
    r"^head\.norm": "pooler_norm",
    r"^classifier\.out_proj": "classifier",
}


def encoder_weights(checkpoint: Weights) -> Weights:
    # RoBERTa's classifier brings a pooler of its own.
    unused = {r"\bpooler\.": None} if "classifier.dense.weight" in checkpoint else {}
    return renamed(checkpoint, {**unused, **_NAMES})
