"""Searching Hugging Face, and adding to and deleting from its cache."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    DeleteCacheStrategy,
    HfApi,
    ModelInfo,
    RepoFile,
    hf_hub_download,
    snapshot_download,
)
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import filter_repo_objects, httpx
from tqdm.auto import tqdm

from ...protocol.cache_folder import LABEL_FILE, probe_prefix
from ...protocol.checkpoint import read_json
from ...protocol.drafters import SIDECARS, drafter_kind
from ..config.architectures import why_unsupported
from ..config.checkpoint import Checkpoint, Unusable, loaded_bytes, read_checkpoint
from ..config.discovery import hugging_face_cache
from ..config.units import format_size
from ..home import Home
from . import LibraryError, NotFound, Unsuitable
from .fit import why_too_large
from .names import has_word, is_ollama_name, search_words, spellings
from .stored import holds, repository_folder, size_on_disk

_DESCRIPTIONS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]
_WEIGHTS = ["model*.safetensors", "*/model*.safetensors", *SIDECARS]
_OTHER_RUNTIMES = ["original/*", "onnx/*", "openvino/*", "metal/*"]  # the same weights over again
_CANDIDATES = 200  # for each query, of which those with every word are kept
_ALTERNATIVES = 5
_THREADS = 8
_REPORT_SECONDS = 0.25

Report = Callable[[str, int, int], None]  # a name, and the bytes of it that have arrived, and all its bytes


@dataclass(frozen=True)
class Conversion:
    name: str
    size: int
    downloads: int
    fits: bool
    unsupported: str | None

    @property
    def verdict(self) -> str:
        return "cannot load" if self.unsupported else "fits" if self.fits else "too large"


def search(words: list[str], budget: int, limit: int) -> list[Conversion]:
    """The MLX conversions that have every word in their name, the most downloaded first."""
    api = HfApi()

    def candidates(query: str) -> list[ModelInfo]:
        expand: Any = ["config", "downloads"]
        return list(
            api.list_models(search=query, filter="mlx", sort="downloads", limit=_CANDIDATES, expand=expand)
        )

    def describe(model: ModelInfo) -> Conversion | None:
        # The Hub's count of parameters does not give a quantized model's size, so its files are listed.
        with suppress(RepositoryNotFoundError):
            if size := sum(_matching(_files(model.id), _WEIGHTS).values()):
                config = model.config or {}
                fits = not why_too_large(loaded_bytes(size, config), budget)
                unsupported = why_unsupported(config) if "model_type" in config else None
                return Conversion(model.id, size, model.downloads or 0, fits, unsupported)
        return None

    longest = max(words, key=len)
    others = [word for word in words if word != longest]
    queries = {" ".join([word, *rest]) for word in spellings(longest.lower()) for rest in ([], others)}
    with explained("Hugging Face could not be searched"), ThreadPoolExecutor(_THREADS) as threads:
        found = {model.id: model for models in threads.map(candidates, sorted(queries)) for model in models}
        wanted = [model for model in found.values() if all(has_word(model.id, word) for word in words)]
        wanted.sort(key=lambda model: -(model.downloads or 0))
        return list(filter(None, threads.map(describe, wanted[:limit])))


def pull(name: str, budget: int, force: bool, report: Report, beside: int = 0) -> Checkpoint:
    """Reports several times a second. Unless forced, it may raise `Unsuitable`.

    `beside` is the size of the model that a drafter must fit in memory with.
    """
    with explained(f"{name} could not be downloaded"):
        try:
            return read_checkpoint(_download(name, _plan(name, budget, force, beside), report))
        except GatedRepoError:
            raise LibraryError(f"{name} is gated: accept its terms on its page, and set HF_TOKEN") from None
        except Unusable as error:
            raise LibraryError(f"{name} cannot be served: {error}") from None


def remove(repository: Path, home: Home) -> int:
    """Deletes every revision, and the prompts cached for them. Returns the bytes that they took."""
    size, snapshots = size_on_disk(repository), list(repository.glob("snapshots/*"))
    # The Hub's library knows which weights other repositories share. It only logs a failure.
    nothing, cache = frozenset[Path](), repository.parent
    DeleteCacheStrategy(size, nothing, nothing, frozenset([repository]), nothing, cache_dir=cache).execute()
    if os.path.lexists(repository):
        raise LibraryError(f"{repository} could not be deleted: check its permissions")
    shutil.rmtree(cache / ".locks" / repository.name, ignore_errors=True)
    # The prompts go last: a request may have loaded the model again, and it writes them while it has weights.
    for label in list(home.cache.glob(f"*/{LABEL_FILE}")):
        with suppress(FileNotFoundError):  # a worker may be trimming the cache
            if holds(repository, os.fsdecode(label.read_bytes()).removesuffix("\n")):
                size += size_on_disk(label.parent)
                shutil.rmtree(label.parent)
    for snapshot in snapshots:
        for verdict in list(home.checks.glob(f"{probe_prefix(snapshot)}-*")):
            verdict.unlink(missing_ok=True)
    return size


def _plan(name: str, budget: int, force: bool, beside: int) -> dict[str, int]:
    """The sizes of the files to fetch. A refusal leaves nothing in the cache."""
    if is_ollama_name(name):
        raise NotFound(f"{name} is an Ollama name, and mlxd runs MLX models{_alternatives(name, budget)}")
    try:
        commit = HfApi().model_info(name).sha
    except HFValidationError:
        raise NotFound(f"{name!r} is not a Hugging Face name, which reads OWNER/MODEL") from None
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        private = ". If it is private, set HF_TOKEN" if "/" in name else ""
        raise NotFound(f"Hugging Face has no model {name}{private}{_alternatives(name, budget)}") from None
    files = _files(name, commit)
    weight_bytes = sum(_matching(files, _WEIGHTS).values())
    if not weight_bytes:
        raise LibraryError(f"{name} has no safetensors weights{_alternatives(name, budget)}")
    snapshot = repository_folder(name) / "snapshots" / str(commit)
    wanted = _matching(files, _DESCRIPTIONS + _WEIGHTS)
    missing = {path: size for path, size in wanted.items() if not (snapshot / path).exists()}
    if missing and not force:
        config = peek_at_config(name, commit) if "config.json" in files else {}
        can_draft = drafter_kind(config) not in (None, "draft_model")
        reason = why_unsupported(config) if config and not can_draft else None
        if reason := reason or why_too_large(beside + loaded_bytes(weight_bytes, config), budget):
            raise Unsuitable(f"{name} would not load: {reason}")
    _check_disk(name, sum(missing.values()))
    return missing


def _check_disk(name: str, size: int) -> None:
    cache = hugging_face_cache()
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    size -= sum(blob.stat().st_size for blob in repository_folder(name).glob("blobs/*.incomplete"))
    if size > free:
        raise LibraryError(f"{name} needs {format_size(size)} in {cache}, and {format_size(free)} is free")


def _download(name: str, files: dict[str, int], report: Report) -> Path:
    bars: list[tqdm] = []
    total = sum(files.values())

    with open(os.devnull, "w") as nowhere, ThreadPoolExecutor(1) as thread:

        class Meter(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"file": nowhere})
                bars.append(self)

        # The weights come last, so a folder that has them all is whole.
        completed, folder = 0, None
        for patterns in (_DESCRIPTIONS, _WEIGHTS):
            bars.clear()
            size = sum(_matching(files, patterns).values())
            options: Any = {"allow_patterns": patterns, "ignore_patterns": _OTHER_RUNTIMES}
            download = thread.submit(snapshot_download, name, tqdm_class=Meter, **options)
            while wait([download], _REPORT_SECONDS).not_done:
                # One bar counts the bytes that have arrived, and another those that are written.
                arrived = max((int(bar.n) for bar in bars if bar.unit == "B"), default=0)
                report(name, completed + min(arrived, size), total)
            folder = download.result()
            completed += size
    report(name, total, total)
    return Path(str(folder))


def _files(name: str, commit: str | None = None) -> dict[str, int]:
    tree = HfApi().list_repo_tree(name, recursive=True, revision=commit)
    return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def _matching(files: dict[str, int], patterns: list[str]) -> dict[str, int]:
    paths = filter_repo_objects(files, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES)
    return {path: files[path] for path in paths}


def peek_at_config(name: str, commit: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return read_json(Path(hf_hub_download(name, "config.json", revision=commit, cache_dir=scratch)))


def _alternatives(name: str, budget: int) -> str:
    words = [word for word in search_words(name) if word]
    with suppress(LibraryError):
        if words and (found := search(words, budget, _ALTERNATIVES)):
            lines = (f"\n  {model.name}  ({format_size(model.size)}, {model.verdict})" for model in found)
            return ". MLX conversions to try:" + "".join(lines)
    return f". Look for an MLX conversion with `mlxd search {' '.join(words) or 'WORDS'}`"


@contextmanager
def explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise LibraryError(f"{failure}: {error}") from None
