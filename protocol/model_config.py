"""What a model's `config.json` means: which library has its code, and how many tokens it takes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from .checkpoint import read_json

ENCODER_TYPES = ("bert", "camembert", "modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta")
# Language models that mlx-vlm has and mlx-lm lacks. Each was checked, and two needed a fix.
_MLX_VLM_TYPES = ("deepseek_v4", "glm5_next", "inkling2", "inkling2_loop", "qwen4_exp")
UNDECLARED_CONTEXT = 32768  # for a model whose config declares none. The `context` setting can raise it
_CONTEXT_KEYS = (
    *("max_position_embeddings", "max_sequence_length", "max_seq_len", "seq_length"),
    *("n_positions", "n_ctx", "model_max_length"),
)


def needs_mlx_vlm(config: dict[str, Any]) -> bool:
    """A checkpoint that brings its own code is mlx-lm's to load, which runs that only if it is trusted."""
    return config.get("model_type") in _MLX_VLM_TYPES and not config.get("model_file")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config, with that of a multimodal checkpoint's language model at its top."""
    return config | (config.get("text_config") or {})


def declared_context(config: dict[str, Any]) -> int | None:
    """The most tokens that the model takes, by its `config.json`."""
    text = text_config(config)
    limits = [limit for key in _CONTEXT_KEYS if (limit := _as_limit(text.get(key)))]
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        stretched = int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or 0))
        return max([stretched, *limits[:1]]) or None
    if not limits and config.get("model_type") in ("gemma3", "gemma3_text"):
        return 131072  # transformers' default for Gemma 3, which its configs therefore leave out
    return limits[0] if limits else None


def first_position(config: dict[str, Any]) -> int:
    """RoBERTa and its kin count positions from after the id of the padding token."""
    skips = config.get("model_type") in ("camembert", "mpnet", "roberta", "xlm-roberta")
    return config.get("pad_token_id", 1) + 1 if skips else 0


def retrieval_context(folder: Path, config: dict[str, Any]) -> int | None:
    """The most tokens that an embedder or a reranker takes."""
    positions = declared_context(config)
    limits = (
        positions and positions - first_position(config),
        config.get("max_trained_positions"),
        read_json(folder / "sentence_bert_config.json").get("max_seq_length")
        or read_json(folder / "tokenizer_config.json").get("model_max_length"),
    )
    return min(filter(None, map(_as_limit, limits)), default=None)


def _as_limit(value: Any) -> int | None:
    """A number of tokens may be written as 8192.0 or "8192". A tokenizer with no limit declares 1e30."""
    with suppress(TypeError, ValueError, OverflowError):
        return int(value) if 0 < int(value) < 2**31 else None
    return None
