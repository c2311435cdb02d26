"""Tiny checkpoints in their makers' layouts. It imports no MLX, so that PyTorch can load them too."""

from functools import partial
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from .retrieval import HEADS, LAYERS, PIECES, WIDTH, declare, random_weights, write_checkpoint, write_json

QUERY = "why so"
# Of unlike lengths, so that some are padded, and some are longer than a window or a block of queries.
TEXTS = ["a", "hello there", "a rather longer text than the rest", "abcdefg" * 20, "hijkl mnop" * 65]
PAIR_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}: {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}Is the document relevant?{% endif %}"
)

_MLP, _POSITIONS = 2 * WIDTH, 640
_SQUARE, _UP, _DOWN, _NORM = (WIDTH, WIDTH), (_MLP, WIDTH), (WIDTH, _MLP), (WIDTH,)
_WORDS = (len(PIECES), WIDTH)
_FRAME = "<s> $A </s>", "<s> $A </s> $B </s>"
_ONE_LABEL = {"id2label": {"0": "LABEL_0"}}


def _shapes(prefix, layer, others, biased=()):
    modules = {f"{prefix}.{depth}.{name}": shape for depth in range(LAYERS) for name, shape in layer.items()}
    modules |= others
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if name.endswith(biased)}
    return {f"{name}.weight": shape for name, shape in modules.items()} | biases


def mpnet(folder: Path) -> Path:
    layer = {f"attention.attn.{name}": _SQUARE for name in "qkvo"}
    layer |= {"attention.LayerNorm": _NORM, "intermediate.dense": _UP}
    layer |= {"output.dense": _DOWN, "output.LayerNorm": _NORM}
    others = {"embeddings.word_embeddings": _WORDS, "embeddings.position_embeddings": (_POSITIONS + 2, WIDTH)}
    others |= {"embeddings.LayerNorm": _NORM, "encoder.relative_attention_bias": (32, HEADS)}
    shapes = _shapes("encoder.layer", layer, others, ("LayerNorm", "dense", ".q", ".k", ".v", ".o"))
    config = {"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]}
    write_checkpoint(folder, config | {"max_position_embeddings": _POSITIONS + 2}, shapes, *_FRAME)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": _POSITIONS})
    return declare(folder, Pooling=_pooling("mean"), Normalize=None)


def nomic(folder: Path) -> Path:
    layer = {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.out_proj": _SQUARE, "norm1": _NORM, "norm2": _NORM}
    layer |= {"mlp.fc11": _UP, "mlp.fc12": _UP, "mlp.fc2": _DOWN}
    others = {"embeddings.word_embeddings": _WORDS, "embeddings.token_type_embeddings": (2, WIDTH)}
    shapes = _shapes("encoder.layers", layer, others | {"emb_ln": _NORM}, ("norm1", "norm2", "emb_ln"))
    config = {
        "model_type": "nomic_bert",
        "architectures": ["NomicBertModel"],
        "activation_function": "swiglu",
    }
    config |= {"n_positions": 8192, "max_trained_positions": 2048, "rotary_emb_base": 1000}
    write_checkpoint(folder, config, shapes, *_FRAME)
    return declare(folder, Pooling=_pooling("mean"))


def modernbert(folder: Path, pooling: str, reranks: bool = False) -> Path:
    layer = {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": _SQUARE, "attn_norm": _NORM, "mlp_norm": _NORM}
    layer |= {"mlp.Wi": (2 * _MLP, WIDTH), "mlp.Wo": _DOWN}
    others = {"embeddings.tok_embeddings": _WORDS, "embeddings.norm": _NORM, "final_norm": _NORM}
    shapes = _shapes("layers", layer, others)
    del shapes["layers.0.attn_norm.weight"]
    config = {"model_type": "modernbert", "architectures": ["ModernBertModel"], "local_attention": 16}
    config |= {"global_rope_theta": 5000, "local_rope_theta": 100, "max_position_embeddings": _POSITIONS}
    config |= dict.fromkeys(("bos_token_id", "cls_token_id"), 0) | dict.fromkeys(
        ("eos_token_id", "sep_token_id"), 2
    )
    if not reranks:
        return declare(write_checkpoint(folder, config, shapes, *_FRAME), Pooling=_pooling(pooling))
    shapes = {f"model.{name}": shape for name, shape in shapes.items()}
    shapes |= _shapes(
        "", {}, {"head.dense": _SQUARE, "head.norm": _NORM, "classifier": (1, WIDTH)}, "classifier"
    )
    config |= {"architectures": ["ModernBertForSequenceClassification"], "classifier_pooling": pooling}
    return write_checkpoint(folder, config | _ONE_LABEL, shapes, *_FRAME)


def _decoder(norms: tuple[str, ...], vocabulary: int) -> tuple[dict, dict]:
    head = WIDTH // HEADS
    layer = {"self_attn.q_proj": _SQUARE, "self_attn.o_proj": _SQUARE}
    layer |= {f"self_attn.{name}_proj": (2 * head, WIDTH) for name in "kv"}
    layer |= {f"self_attn.{name}_norm": (head,) for name in "qk"}
    layer |= {"mlp.gate_proj": _UP, "mlp.up_proj": _UP, "mlp.down_proj": _DOWN}
    layer |= {f"{name}_layernorm": _NORM for name in ("input", "post_attention", *norms)}
    config = {"num_key_value_heads": 2, "head_dim": head, "rms_norm_eps": 1e-6, "rope_theta": 5000}
    config |= {"max_position_embeddings": 1024, "vocab_size": vocabulary}
    return config, _shapes("layers", layer, {"embed_tokens": (vocabulary, WIDTH), "norm": _NORM})


def embedding_gemma(folder: Path) -> Path:
    config, shapes = _decoder(("pre_feedforward", "post_feedforward"), len(PIECES))
    config |= {"model_type": "gemma3_text", "architectures": ["Gemma3TextModel"], "sliding_window": 16}
    config |= {"use_bidirectional_attention": True, "rope_local_base_freq": 100, "query_pre_attn_scalar": 16}
    config |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    write_checkpoint(folder, config, shapes, *_FRAME)
    dense = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    up = dense | {"in_features": WIDTH, "out_features": _MLP}
    down = dense | {"in_features": _MLP, "out_features": WIDTH}
    declare(folder, Pooling=_pooling("mean"), Dense=up, Dense_=down, Normalize=None)
    for name, shape in (("2_Dense", _UP), ("3_Dense", _DOWN)):
        random_weights(folder / name, {"linear.weight": shape})
    return folder


def qwen3_reranker(folder: Path, head: str, template: str = PAIR_TEMPLATE) -> Path:
    """Its `head` is the embedding table ("tied"), "lm_head" or a classifier ("score")."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "no", "ye", "yes"]
    merges = [("n", "o"), ("y", "e"), ("ye", "s")]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    vocabulary = tokenizer.get_vocab_size()
    config, shapes = _decoder((), vocabulary)
    shapes = {f"model.{name}": shape for name, shape in shapes.items()}
    config |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    config |= {"tie_word_embeddings": head == "tied", "pad_token_id": tokenizer.token_to_id("<pad>")}
    if head != "tied":
        shapes[f"{head}.weight"] = (1 if head == "score" else vocabulary, WIDTH)
    if head == "score":
        config |= _ONE_LABEL | {"architectures": ["Qwen3ForSequenceClassification"]}
    write_checkpoint(folder, config, shapes, *_FRAME)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    call = {"method": "forward", "method_output_name": "logits"}
    write_json(
        folder / "sentence_bert_config.json",
        {
            "transformer_task": "sequence-classification" if head == "score" else "text-generation",
            "modality_config": {"text": call, "message": call | {"format": "flat"}},
            "module_output_name": "scores" if head == "score" else "causal_logits",
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        },
    )
    prompts = {"prompts": {"query": "Find the reason"}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts | {"model_type": "CrossEncoder"})
    answers = {"true_token_id": pieces.index("yes"), "false_token_id": pieces.index("no")}
    return declare(folder) if head == "score" else declare(folder, LogitScore=answers)


def _pooling(mode: str) -> dict:
    return {"embedding_dimension": WIDTH, "pooling_mode": mode}


EMBEDDERS = {
    "mpnet": mpnet,
    "nomic-bert": nomic,
    "modernbert-cls": partial(modernbert, pooling="cls"),
    "modernbert-mean": partial(modernbert, pooling="mean"),
    "embedding-gemma": embedding_gemma,
}
RERANKERS = {
    "modernbert-cls-reranker": partial(modernbert, pooling="cls", reranks=True),
    "modernbert-mean-reranker": partial(modernbert, pooling="mean", reranks=True),
    **{f"qwen3-{head}-reranker": partial(qwen3_reranker, head=head) for head in ("tied", "lm_head", "score")},
}
