"""What both processes read from a checkpoint's files. The daemon advertises it before a worker has loaded."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ENCODER_TYPES = ("bert", "camembert", "modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta")

_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_CONTEXT_KEYS = (
    *("max_position_embeddings", "max_sequence_length", "max_seq_len", "seq_length"),
    *("n_positions", "n_ctx", "model_max_length"),
)


def read_json(path: Path) -> Any:
    """A file that is absent declares nothing."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def stamp_files(folder: Path) -> str:
    """Changes whenever the weights, the tokenizer or the template may have."""
    kinds = (".safetensors", ".json", ".jinja")
    files = sorted(file for file in folder.glob("[!.]*") if file.suffix in kinds and file.is_file())
    return hashlib.sha256(repr(file_stamps(files)).encode()).hexdigest()


def file_stamps(files: Iterable[Path]) -> list[tuple[int, ...]]:
    # Any write to a file changes its ctime, which no program can set. Hashing the weights would take seconds.
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files)]


def safetensors_header(file: Path) -> bytes:
    """JSON that lists every tensor."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        return stream.read(size if size <= _LARGEST_HEADER else 0)


def tensor_names(file: Path) -> list[str]:
    """A damaged file has none. Loading it reports the damage."""
    try:
        return list(json.loads(safetensors_header(file)))
    except ValueError:
        return []


def declared_context(config: dict[str, Any]) -> int | None:
    """The most tokens that the model takes, by its `config.json`."""
    text = config | (config.get("text_config") or {})
    limits = [limit for limit in map(text.get, _CONTEXT_KEYS) if isinstance(limit, int) and limit > 0]
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        stretched = int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or 0))
        return max([stretched, *limits[:1]]) or None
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
    # A tokenizer with no limit declares 1e30.
    return min((limit for limit in limits if isinstance(limit, int) and 0 < limit < 2**31), default=None)
