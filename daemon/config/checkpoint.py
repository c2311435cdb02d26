"""What a model's folder says about it, read without loading anything."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...protocol.checkpoint import ENCODER_TYPES, declared_context, read_json, retrieval_context
from ...protocol.commands import ModelKind
from ...protocol.vision import vision_support
from ..mac import ON_MAC
from .architectures import why_unsupported
from .deadline import read_in_time

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.txt", "vocab.json")


class Unusable(Exception):
    """The folder holds no whole model that mlxd can serve."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    kind: ModelKind
    architecture: str
    context: int | None
    quantization_bits: int | None
    size: int  # of the weights on disk
    memory: int  # an estimate of the weights once loaded
    token_bytes: int  # an estimate of its KV cache per token; 0 if the config does not say
    modified: float
    unsupported: str | None  # why it cannot be served, though it may draft for another
    doubt: str | None  # why it is served only where the owner names it
    has_own_code: bool
    vision: bool  # whether it reads images
    no_vision_reason: str  # why not, if it was made to


def read_checkpoint(folder: Path) -> Checkpoint:
    try:
        return read_in_time(_read, folder)
    except OSError as error:
        raise Unusable(f"{error.filename} cannot be read: {error.strerror}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Unusable(f"the JSON files in {folder} have an unexpected shape: {error!r}") from None


def _read(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise Unusable(f"{folder} is not a folder" if folder.exists() else f"the folder {folder} is missing")
    modules = _json(folder / "modules.json")
    inner = folder / modules[0]["path"] if modules else folder  # older embedders keep the model one down
    config = _json(inner / "config.json")
    if not config:
        if any(inner.glob("*.gguf")):
            raise Unusable(f"{inner} holds GGUF weights, which MLX cannot serve: get an MLX conversion")
        raise Unusable(f"{inner} has no config.json")
    weights = [file.stat() for file in _weight_files(inner)]
    size = sum(file.st_size for file in weights)
    text = config | (config.get("text_config") or {})
    bits = _bits(config)
    kind, certain = _kind(folder, config, bool(modules))
    tower = vision_support(inner, config)
    return Checkpoint(
        folder=folder.resolve(),
        kind=kind,
        architecture=str(config.get("model_type", "")),
        context=declared_context(config) if kind == "generate" else retrieval_context(inner, config),
        quantization_bits=bits and int(bits),
        size=size,
        memory=loaded_bytes(size, config),
        token_bytes=_cached_values(text) * (4 if _is_widened(config) or _is_float32(config) else 2),
        modified=max(file.st_mtime for file in weights),
        unsupported=why_unsupported(config),
        doubt=_doubt(inner, certain),
        has_own_code=bool(config.get("model_file")),
        vision=tower.family is not None and kind == "generate",
        no_vision_reason=tower.obstacle,
    )


def loaded_bytes(size: int, config: dict[str, Any]) -> int:
    return 2 * size if _is_widened(config) else size


def _is_widened(config: dict[str, Any]) -> bool:
    """The CPU build computes unquantized models in float32."""
    return not (ON_MAC or _bits(config) or _is_float32(config))


def _is_float32(config: dict[str, Any]) -> bool:
    text = config | (config.get("text_config") or {})
    return (text.get("dtype") or text.get("torch_dtype")) == "float32"


def _bits(config: dict[str, Any]) -> int | None:
    return (config.get("quantization") or config.get("quantization_config") or {}).get("bits")


def _doubt(folder: Path, kind_is_certain: bool) -> str | None:
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return "it has no tokenizer files"
    if not kind_is_certain:
        return (
            "its config.json does not show a model that generates, embeds or reranks. If it is one, set kind"
        )
    return None


def _cached_values(config: dict[str, Any]) -> int:
    """How many numbers the layers that see the whole context keep for each token."""
    with suppress(KeyError, TypeError, ValueError, ArithmeticError):
        layers = int(config["num_hidden_layers"]) // int(config.get("full_attention_interval") or 1)
        layers = sum(kind == "full_attention" for kind in config.get("layer_types") or ()) or layers
        if latent := config.get("kv_lora_rank"):
            return max(0, layers * (int(latent) + int(config["qk_rope_head_dim"])))
        heads = int(config["num_attention_heads"])
        width = int(config.get("head_dim") or config["hidden_size"] // heads)
        return max(0, 2 * layers * int(config.get("num_key_value_heads") or heads) * width)
    return 0


def _kind(folder: Path, config: dict[str, Any], has_modules: bool) -> tuple[ModelKind, bool]:
    """What the model does, and whether that is more than a guess."""
    head = (config.get("architectures") or [""])[0]
    encoder = config.get("model_type") in ENCODER_TYPES
    rotary = "rope_theta" in config or "rope_parameters" in config
    cross_encoder = _json(folder / "config_sentence_transformers.json").get("model_type") == "CrossEncoder"
    if head.endswith("ForSequenceClassification"):
        return "rerank", (encoder or (rotary and cross_encoder)) and len(config.get("id2label") or []) <= 1
    if has_modules:
        return "rerank" if cross_encoder else "embed", encoder or rotary
    # Only its name tells an early Qwen3-Reranker, or a conversion of it, from a chat model.
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    if config.get("model_type") == "qwen3" and "qwen3-reranker" in name.lower():
        return "rerank", True
    if encoder:
        return "embed", head.endswith("Model")  # with a head, it was trained for another task
    causal = head.endswith(("ForCausalLM", "LMHeadModel"))
    if head.endswith("Model") and not causal:
        return "embed", False  # a decoder with no head to generate with
    wraps_causal = head.endswith("ForConditionalGeneration") and "text_config" in config
    return "generate", causal or wraps_causal or (not head and "vocab_size" in config)


def _weight_files(folder: Path) -> list[Path]:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise Unusable(f"{folder} has no model*.safetensors file (GGUF and PyTorch weights cannot be served)")
    # A shard's name says how many there are. The index may not: converters copy the original's unchanged.
    _, numbered, total = files[0].stem.rpartition("-of-")
    if numbered and total.isdigit() and len(files) < int(total):
        raise Unusable(f"{folder} has {len(files)} of its {int(total)} weight files: finish the download")
    return files


def _json(path: Path) -> Any:
    try:
        return read_json(path)
    except (ValueError, RecursionError) as error:
        raise Unusable(str(error)) from None
