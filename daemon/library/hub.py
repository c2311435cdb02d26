"""Asks Hugging Face which models it has, and which files make each of them."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    ModelInfo,
    RepoFile,
    constants,
    get_session,
    hf_hub_download,
    set_client_factory,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import httpx

from ...protocol.checkpoint import IncompleteCheckpoint, read_json, select_files
from ..catalog.architectures import why_unsupported
from ..catalog.checkpoint import loaded_bytes
from ..catalog.variants import variants_among
from ..config.units import format_size
from . import LibraryError, NotFound
from .fit import why_too_large
from .names import has_word, is_ollama_name, search_words, spellings, split_name
from .stored import stored_variants

_CANDIDATES = 200  # results to ask for in each query, before filtering by the user's words
_ALTERNATIVES = 5
_THREADS = 8


class _ClientWithTimeout(httpx.Client):
    """The Hub's library sets no timeout on API calls, and retries others for minutes."""

    def send(self, request: httpx.Request, *, stream: bool = False, **options: Any) -> httpx.Response:
        if stream:  # a file's content, which the library resumes after a timeout of its own
            return super().send(request, stream=True, **options)
        seconds = constants.HF_HUB_ETAG_TIMEOUT
        request.extensions["timeout"] = httpx.Timeout(seconds).as_dict()
        try:
            return super().send(request, **options)
        except httpx.TimeoutException:
            raise TimeoutError(f"timed out: {request.url.host} did not answer in {seconds} s") from None


set_client_factory(partial(_ClientWithTimeout, event_hooks=get_session().event_hooks, follow_redirects=True))


@dataclass(frozen=True)
class RemoteModel:
    """One model in a repository. Paths are relative to the repository."""

    repository: str
    commit: str
    variant: str  # "" for the root
    variants: list[str]  # all that the repository has
    files: list[RepoFile]
    shards: set[str]
    weight_bytes: int

    @property
    def name(self) -> str:
        return str(Path(self.repository, self.variant))

    def read_config(self) -> dict[str, Any]:
        path = str(Path(self.variant, "config.json"))
        is_listed = any(file.path == path for file in self.files)
        return read_remote_json(self.repository, self.commit, path) if is_listed else {}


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
        with suppress(RepositoryNotFoundError, LibraryError):
            # Without the index, the names of the shards decide. That saves a request for each result.
            size, config = _select(model.id, "main", lambda _: {}).weight_bytes, model.config or {}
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


def find_model(name: str, budget: int) -> RemoteModel:
    """The model that a name stands for, at `main`. An error suggests conversions that fit in `budget`."""
    if is_ollama_name(name):
        raise NotFound(f"{name} is an Ollama name, and mlxd runs MLX models{_alternatives(name, budget)}")
    repository, _ = split_name(name)
    try:
        commit = str(HfApi().model_info(repository).sha)
    except HFValidationError:
        raise NotFound(f"{name[:200]!r} is not a Hugging Face name, which reads OWNER/MODEL") from None
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        advice = ". If it is private, set HF_TOKEN" if "/" in name else ""
        advice += _alternatives(repository, budget)
        raise NotFound(f"Hugging Face has no model {repository}{advice}") from None
    try:
        return _select(name, commit, partial(read_remote_json, repository, commit))
    except NotFound:
        raise
    except LibraryError as error:
        raise LibraryError(f"{error}{_alternatives(repository, budget)}") from None


def _select(name: str, commit: str, read: Callable[[str], Any]) -> RemoteModel:
    """The variant that is named, or else the root, a variant that is on disk, or the preferred variant."""
    repository, wanted = split_name(name)
    tree = HfApi().list_repo_tree(repository, recursive=True, revision=commit)
    listing = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    variants, on_disk = variants_among(listing), stored_variants(repository)
    if wanted and wanted not in variants:
        others = f"It has {', '.join(variants)}" if variants else f"Pull {repository}"
        raise NotFound(f"{repository} has no variant {wanted[:200]!r}. {others}")
    if not any(path.endswith(".safetensors") for path in listing):
        raise LibraryError(f"{name} has no safetensors weights")
    failures = []
    for variant in [wanted] if wanted else ["", *sorted(variants, key=lambda each: each not in on_disk)]:
        prefix = variant and f"{variant}/"
        inside = {
            path.removeprefix(prefix): file for path, file in listing.items() if path.startswith(prefix)
        }
        try:
            files = select_files(inside, lambda path, inside=inside: read(inside[path].path))
        except IncompleteCheckpoint as error:
            failures.append(f"{name} {error}")
            continue
        if not any(Path(path).name == "config.json" for path in files.metadata):
            failures.append(f"{name} has no config.json")
            continue
        return RemoteModel(
            repository,
            commit,
            variant,
            variants,
            files=[inside[path] for path in files.metadata + files.weights],
            shards={prefix + path for path in files.shards},
            weight_bytes=sum(inside[path].size for path in files.weights),
        )
    raise LibraryError(failures[0])


def read_remote_json(repository: str, commit: str | None, path: str) -> Any:
    """Leaves nothing in the cache, as the pull may yet be refused."""
    with tempfile.TemporaryDirectory() as scratch:
        return read_json(Path(hf_hub_download(repository, path, revision=commit, cache_dir=scratch)))


def _alternatives(name: str, budget: int) -> str:
    words = [word for word in search_words(name) if word]
    with suppress(LibraryError):
        if words and (found := search(words, budget, _ALTERNATIVES)):
            lines = (f"\n  {model.name}  ({format_size(model.size)}, {model.verdict})" for model in found)
            return ". MLX conversions to try:" + "".join(lines)
    return f". Look for an MLX conversion with `mlxd search {' '.join(words) or 'WORDS'}`"


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turns an error of the network or the disk into a `LibraryError` that starts with `failure`."""
    try:
        yield
    except (LocalEntryNotFoundError, ValueError) as error:  # the library wraps a failed request in these
        raise LibraryError(f"{failure}: {error.__cause__ or error}") from None
    except (OSError, httpx.HTTPError) as error:
        raise LibraryError(f"{failure}: {error}") from None
