"""Which files make a model, and which version of them. Both processes, and every load, ask here."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from posixpath import basename
from typing import Any

from .stamps import Stamp, Stamps, stamp

INDEX = "model.safetensors.index.json"

# Sidecars hold weights that the language model does not load. Each has a whole MTP head or vision tower, and
# copies for other servers may be quantized otherwise, so only the first of a list that exists is used.
_HEAD_SIDECARS = (
    *("mtp.safetensors", "mtp/model.safetensors", "mtp/weights.safetensors", "optiq/mtp.safetensors"),
    *("model-mtp.safetensors", "model_mtp.safetensors"),
)
_TOWER_SIDECARS = (
    *("optiq/optiq_vision.safetensors", "optiq_vision.safetensors"),
    *("model-vision.safetensors", "model-visual.safetensors", "model_visual.safetensors"),
)
_OTHER_WEIGHTS = (".gguf", ".bin", ".pt", ".pth", ".onnx", ".npz", ".h5")
_UNFINISHED = "its download is unfinished"
TEMPLATES = "additional_chat_templates/"
_METADATA = (".json", ".jsonl", ".jinja", ".model", ".tiktoken", ".txt", ".py")
# The metadata that a load may read. Notes, logs and adapters have like names, and must not reload a model.
LOADED_METADATA = re.compile(
    r"tokenizer|vocab|merges|config_sentence|\.(jinja|model|tiktoken|py)$"
    r"|((?<!adapter_)config|index|modules|normalizer|tekken|template|tokens|tokens_map)\.json$"
)
# The metadata that changes what the network computes from given tokens and images.
_COMPUTED_WITH = re.compile(r"config\.json|hf_quant_config\.json|\w*processor_config\.json|.*\.py")
_SHARD = re.compile(r"(model|(?P<prefix>model[^/]*)-\d+-of-(?P<total>\d+))\.safetensors")
_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_SAMPLE_BYTES = 4096


class IncompleteCheckpoint(ValueError):
    """The files are not one whole model. The message reads on from the name of their folder or repository."""


@dataclass(frozen=True)
class ModelFiles:
    """The files that make one model, as paths relative to its folder."""

    shards: tuple[str, ...]
    head: tuple[str, ...]  # the sidecar of an MTP head, if there is one
    tower: tuple[str, ...]  # the sidecar of a vision tower, likewise
    modules: tuple[str, ...]  # the weights of an embedder's later stages, such as `2_Dense`
    metadata: tuple[str, ...]  # configs, the tokenizer, templates and code

    @property
    def weights(self) -> tuple[str, ...]:
        return self.shards + self.head + self.tower + self.modules

    @property
    def loaded(self) -> tuple[str, ...]:
        """All that a worker may read. A change to any of them makes a new version of the model."""
        return self.weights + tuple(name for name in self.metadata if LOADED_METADATA.search(name))

    @property
    def network(self) -> tuple[str, ...]:
        """All that cached keys and values depend on. A new chat template leaves them valid."""
        return (*filter(_COMPUTED_WITH.fullmatch, self.metadata), *self.shards, *self.tower)


def select_files(names: Collection[str], read: Callable[[str], Any]) -> ModelFiles:
    """Picks a model's files from a listing of a folder or of a repository. Raises IncompleteCheckpoint.

    `names` are relative paths. `read` parses one of them as JSON: only `modules.json` and the index are read.
    """
    root, *stages = _module_folders(names, read)
    inside = {name.removeprefix(root) for name in names if name.startswith(root)}
    indexed: set[str] = set()
    if INDEX in inside:
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # a broken index is a stale one
            indexed = {
                name for name in map(str, read(root + INDEX)["weight_map"].values()) if "/" not in name
            }
    sidecars = {*_HEAD_SIDECARS, *_TOWER_SIDECARS}
    folders = {"", root, TEMPLATES, *stages}
    metadata = (name for name in names if name.endswith(_METADATA) and not basename(name).startswith("."))
    return ModelFiles(
        shards=tuple(root + name for name in _select_shards(inside - sidecars, indexed - sidecars)),
        head=tuple(name for name in _HEAD_SIDECARS if name in names)[:1],
        tower=tuple(name for name in _TOWER_SIDECARS if name in names)[:1],
        modules=tuple(name for stage in stages if (name := f"{stage}model.safetensors") in names),
        metadata=tuple(sorted(name for name in metadata if name.removesuffix(basename(name)) in folders)),
    )


def _select_shards(names: set[str], indexed: set[str]) -> list[str]:
    """The index decides if all that it lists is there. Otherwise the names of the shards do.

    Converters often copy the original's index unchanged, so it may list shards that never existed here.
    """
    if indexed and indexed <= names:
        return sorted(indexed)
    candidates = sorted(name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name))
    if not candidates:
        cause = _UNFINISHED if indexed else _why_no_shards(names)
        raise IncompleteCheckpoint(f"has no model*.safetensors file: {cause}")
    if not (found := _by_set(candidates)):
        return candidates
    # If part of what the index lists has arrived, a stray file must not stand in for the rest. The index also
    # knows how many there are, as gpt-oss has three shards that are named "of 2".
    listed = {key: len(files) for key, files in _by_set(indexed).items() if key in found}
    totals = listed or {key: key[1] for key in found}
    whole = [found[key] for key, total in totals.items() if len(found[key]) >= total]
    if not whole:
        key, total = next(iter(totals.items()))
        raise IncompleteCheckpoint(f"has {len(found[key])} of its {total} weight files: {_UNFINISHED}")
    if len(whole) > 1:
        raise IncompleteCheckpoint(
            f"has several sets of weights ({', '.join(files[0] for files in whole)}), "
            f"and no {INDEX} that lists one of them: remove the others"
        )
    return whole[0]


def _why_no_shards(names: set[str]) -> str:
    if any(name.endswith(_OTHER_WEIGHTS) for name in names):
        return "GGUF and PyTorch weights cannot be served"
    if other := min((name for name in names if name.endswith(".safetensors") and name[0] != "."), default=""):
        return f"{other} is not named or placed as a model's weights are"
    return _UNFINISHED


def _by_set(names: Iterable[str]) -> dict[tuple[str, int], list[str]]:
    """Groups shards by their prefix and by the number that they are "of". Other names are left out."""
    sets = defaultdict(list)
    for name in sorted(names):
        if shard := _SHARD.fullmatch(name):
            sets[shard["prefix"] or "", int(shard["total"] or 1)].append(name)
    return sets


def _module_folders(names: Collection[str], read: Callable[[str], Any]) -> list[str]:
    """The folders of a sentence-transformers model's stages, as prefixes. The first has the network."""
    modules = read("modules.json") if "modules.json" in names else ()
    if not all(isinstance(module, dict) and isinstance(module.get("path"), str) for module in modules):
        raise IncompleteCheckpoint("has a modules.json in which a module has no path")
    return ["".join(f"{part}/" for part in PurePosixPath(module["path"]).parts) for module in modules] or [""]


def model_files(folder: Path) -> ModelFiles:
    """`select_files` for a folder on disk. A link whose target is missing counts as absent."""

    def read(name: str) -> Any:
        path = folder / name
        return _short_index(path, stamp(path)) if path.name == INDEX else read_json(path)

    sidecars = (name.removesuffix(basename(name)) for name in _HEAD_SIDECARS + _TOWER_SIDECARS)
    try:
        places = {TEMPLATES, *sidecars, *_module_folders(["modules.json"], read)}
        names = {place + file.name for place in places for file in _files_in(folder / place)}
        return select_files(names, read)
    except IncompleteCheckpoint as error:
        raise IncompleteCheckpoint(f"{folder} {error}") from None


@lru_cache(1024)
def _short_index(path: Path, version: Stamp) -> Any:
    """The index with one entry for each shard. Parsing a large one holds the GIL for 30 ms at every scan."""
    return {"weight_map": {shard: shard for shard in read_json(path)["weight_map"].values()}}


def _files_in(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.is_file()] if folder.is_dir() else []


def shard_paths(folder: Path) -> list[Path]:
    """Files with other names than shards have may be rival copies, which only their tensors show."""
    paths, holders = [folder / name for name in model_files(folder).shards], {}
    for path in (each for each in paths if not _SHARD.fullmatch(each.name)):
        for tensor in tensor_names(path):
            if (other := holders.setdefault(tensor, path)) != path:
                raise IncompleteCheckpoint(f"{other} and {path.name} both hold {tensor}: remove one")
    return paths


def stamp_checkpoint(folder: Path) -> Stamps:
    return Stamps.of(folder / name for name in model_files(folder).loaded)


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        cause = f"{folder} is not a folder" if folder.exists() else f"the folder {folder} is missing"
        raise ValueError(cause)


def read_json(path: Path) -> Any:
    """A file that is absent declares nothing."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, list if path.name == "modules.json" else dict):
        raise ValueError(f"{path} holds the wrong kind of JSON value: {type(value).__name__}")
    return value


def _safetensors_header(file: Path) -> bytes:
    """JSON that lists every tensor."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        return stream.read(size if size <= _LARGEST_HEADER else 0)


def tensor_shapes(file: Path) -> dict[str, list[int]]:
    """A damaged file has none. Loading it reports the damage."""
    try:
        tensors = json.loads(_safetensors_header(file))
        return {name: tensor["shape"] for name, tensor in tensors.items() if name != "__metadata__"}
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
        return {}


def tensor_names(file: Path) -> list[str]:
    return sorted(tensor_shapes(file))


def sample_digest(file: Path, samples: int) -> str:
    """Of the size, the header and evenly spread samples. Unlike a stamp, it is equal for two copies."""
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        digest = hashlib.sha256(b"%d " % size + _safetensors_header(file))
        for start in range(size - _SAMPLE_BYTES, -_SAMPLE_BYTES, -max(_SAMPLE_BYTES, size // samples)):
            digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, max(0, start)))
    return digest.hexdigest()
