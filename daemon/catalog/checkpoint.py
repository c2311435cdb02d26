"""What the folder of a model or of an adapter says about it, read without loading anything."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ...protocol.adapter import Adapter, adapter_files, stamp_adapter
from ...protocol.checkpoint import check_folder, model_files, read_json, tensor_shapes
from ...protocol.commands import ModelKind
from ...protocol.model_config import ENCODER_TYPES, declared_context, retrieval_context, text_config
from ...protocol.speech import speech_family
from ...protocol.stamps import Stamps
from ...protocol.vision import vision_support
from ..mac import ON_MAC
from .architectures import why_unsupported
from .deadline import read_in_time
from .variants import place_in_cache

T = TypeVar("T")

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.txt", "vocab.json")
_LARGEST_LFS_POINTER = 1024  # what `git clone` leaves in place of the weights where Git LFS is not installed


class Unusable(Exception):
    """The folder holds no whole model that mlxd can serve."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    kind: ModelKind
    architecture: str
    context: int | None
    quantization_bits: int | None
    quantization: str | None  # as users are shown it
    parameters: int
    embedding_length: int | None  # of an embedder's vectors, or else of the hidden state
    size: int  # of the weights on disk, sidecars included
    memory: int  # an estimate of the weights once loaded, without the sidecars
    head_bytes: int  # of an MTP head in a sidecar
    token_bytes: int  # an estimate of its KV cache per token; 0 if the config does not say
    modified: float
    unsupported: str | None  # why it cannot be served, though it may draft for another
    doubt: str | None  # why discovery does not offer it, though the owner may still name it
    has_own_code: bool
    vision: bool  # whether it reads images
    no_vision_reason: str  # why not, if it was made to
    version: str  # differs whenever a file that a worker reads has changed
    watched: Stamps = field(compare=False, repr=False)  # read it again if one of these changes


def read_checkpoint(folder: Path, key: str = "") -> Checkpoint:
    """Raises Unusable. `key` is the setting that names the folder."""
    return _read_folder(_read, folder, key)


def is_whole(folder: Path) -> bool:
    with suppress(Unusable):
        return bool(read_checkpoint(folder))
    return False


def read_adapter(folder: Path, key: str) -> tuple[Adapter, Stamps]:
    """Also returns the paths to watch. Only a worker can tell whether the adapter fits its model."""
    return _read_folder(_read_adapter, folder, key)


def _read_folder(read: Callable[[Path], T], folder: Path, key: str) -> T:
    try:
        return read_in_time(read, folder)
    except OSError as error:
        cause = f"{error.filename} cannot be read: {error.strerror}"
    except (Unusable, ValueError) as error:
        cause = str(error)
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        cause = f"the JSON files in {folder} have an unexpected shape: {error!r}"
    raise Unusable(f"{key}: {cause}" if key else cause)


def _read_adapter(folder: Path) -> tuple[Adapter, Stamps]:
    listing, stamps = Stamps.of([folder]), stamp_adapter(folder)
    _, weights = adapter_files(folder)
    return Adapter(str(folder.resolve()), stamps.version, weights.stat().st_size), listing + stamps


def other_format(path: Path) -> str | None:
    """Why not, for what is often taken for a model that MLX can serve."""
    if (path / "config.json").exists():
        return None
    if (path.suffix == ".gguf" and path.is_file()) or any(path.glob("*.gguf")):
        return f"{path} holds GGUF weights, which MLX cannot serve: get an MLX conversion"
    if (path / "adapter_config.json").exists():
        return f"{path} is a LoRA adapter, not a model: use `mlxd serve MODEL --adapter FOLDER`"
    return None


def _read(folder: Path) -> Checkpoint:
    if cause := other_format(folder):
        raise Unusable(cause)
    check_folder(folder)
    listings = Stamps.of([folder, *_revisions(folder)])
    modules = read_json(folder / "modules.json")
    inner = folder / modules[0]["path"] if modules else folder  # older embedders use a subfolder
    if not (inner / "config.json").exists():
        in_cache = folder.name.startswith("models--") or place_in_cache(folder)
        if in_cache and not any(inner.glob("*.*")):
            raise Unusable(f"{inner} has no config.json: its download is unfinished")
        raise Unusable(f"{inner} has no config.json")
    listings += Stamps.of([inner / "config.json"])  # before the read, so that a change in between shows later
    config, files = read_json(inner / "config.json"), model_files(folder)
    stamps = Stamps.of(folder / name for name in files.loaded)
    subfolders = Stamps.of({(folder / name).parent for name in files.loaded} - {folder})
    weights = {name: (folder / name).stat() for name in files.weights}
    for name in (each for each in files.shards if weights[each].st_size < _LARGEST_LFS_POINTER):
        if (folder / name).read_bytes().startswith(b"version https://git-lfs"):
            raise Unusable(f"{folder / name} is only a Git LFS pointer: run `git lfs pull` in its folder")

    def size(names: tuple[str, ...]) -> int:
        return sum(weights[name].st_size for name in names)

    bits = _bits(config)
    kind, certain = _kind(folder, config, bool(modules))
    # An embedder's Dense modules project its vectors to another length.
    projections = (
        read_json(folder / each["path"] / "config.json")
        for each in modules
        if "Dense" in each.get("type", "")
    )
    widths = [text_config(config).get("hidden_size"), *(each.get("out_features") for each in projections)]
    parameters, quantization = _measure_weights([folder / name for name in files.shards], config)
    context = declared_context(config) if kind == "generate" else retrieval_context(inner, config)
    tower = vision_support(inner, config)
    return Checkpoint(
        folder=folder.resolve(),
        kind=kind,
        architecture=speech_family(config) or str(config.get("model_type", "")),
        context=None if kind == "transcribe" else context,
        quantization_bits=bits and int(bits),
        quantization=quantization,
        parameters=parameters,
        embedding_length=widths[-1],
        size=size(files.weights),
        memory=loaded_bytes(size(files.shards + files.modules), config),
        head_bytes=size(files.head),
        token_bytes=_cached_values(text_config(config))
        * (4 if _is_widened(config) or _is_float32(config) else 2),
        modified=max(file.st_mtime for file in weights.values()),
        unsupported=why_unsupported(config),
        doubt=None if speech_family(config) == "parakeet" else _doubt(inner, certain),
        has_own_code=bool(config.get("model_file")),
        vision=tower.family is not None and kind == "generate",
        no_vision_reason=tower.obstacle,
        version=stamps.version,
        watched=listings + stamps + subfolders,
    )


def _revisions(folder: Path) -> list[Path]:
    """For a folder in the Hugging Face cache, the paths that change when another revision arrives."""
    if not (place := place_in_cache(folder)):
        return []
    repository, variant = place
    snapshots = repository / "snapshots"
    return [snapshots, repository / "refs/main", *(snapshot / variant for snapshot in snapshots.iterdir())]


def loaded_bytes(size: int, config: dict[str, Any]) -> int:
    return 2 * size if _is_widened(config) else size


def _is_widened(config: dict[str, Any]) -> bool:
    """The CPU build computes unquantized models in float32."""
    return not (ON_MAC or _bits(config) or _is_float32(config))


def _is_float32(config: dict[str, Any]) -> bool:
    text = text_config(config)
    return (text.get("dtype") or text.get("torch_dtype")) == "float32"


def _bits(config: dict[str, Any]) -> int | None:
    return (config.get("quantization") or config.get("quantization_config") or {}).get("bits")


def _measure_weights(shards: list[Path], config: dict[str, Any]) -> tuple[int, str | None]:
    """The number of parameters, and the format of the quantized ones, such as `mxfp4` or `3.8-bit` for a mix.

    Quantized weights are packed into 32-bit words, so their scales count them: each scale stands for a group.
    """
    sizes = {name: math.prod(shape) for shard in shards for name, shape in tensor_shapes(shard).items()}
    usual, words, quantized = config.get("quantization") or {}, 0, 0
    for module in [name.removesuffix(".scales") for name in sizes if name.endswith(".scales")]:
        own = usual[module] if isinstance(usual.get(module), dict) else usual
        words += sizes.pop(f"{module}.weight", 0)
        quantized += sizes.pop(f"{module}.scales") * own.get("group_size", 64)
        sizes.pop(f"{module}.biases", None)
    bits = 32 * words / quantized if words and quantized else _bits(config)
    mode = usual.get("mode", "affine")
    label = f"{bits:.2g}-bit" if bits else None
    return sum(sizes.values()) + quantized, label if mode == "affine" else str(mode)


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
    if speech_family(config):
        return "transcribe", True
    head = (config.get("architectures") or [""])[0]
    encoder = config.get("model_type") in ENCODER_TYPES
    rotary = "rope_theta" in config or "rope_parameters" in config
    cross_encoder = (
        read_json(folder / "config_sentence_transformers.json").get("model_type") == "CrossEncoder"
    )
    if head.endswith("ForSequenceClassification"):
        return "rerank", (encoder or (rotary and cross_encoder)) and len(config.get("id2label") or []) <= 1
    if has_modules:
        return "rerank" if cross_encoder else "embed", encoder or rotary
    # Only its name tells an early Qwen3-Reranker, or a conversion of it, from a chat model.
    name = place[0].name if (place := place_in_cache(folder)) else folder.name
    if config.get("model_type") == "qwen3" and "qwen3-reranker" in name.lower():
        return "rerank", True
    if encoder:
        return "embed", head.endswith("Model")  # with a head, it was trained for another task
    causal = head.endswith(("ForCausalLM", "LMHeadModel"))
    if head.endswith("Model") and not causal:
        return "embed", False  # a decoder with no head to generate with
    # T5 has such a head too, and neither of these keys.
    multimodal = "text_config" in config or "vision_config" in config
    wraps_causal = head.endswith("ForConditionalGeneration") and multimodal
    return "generate", causal or wraps_causal or (not head and "vocab_size" in config)
