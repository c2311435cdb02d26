"""The models in the Hugging Face cache. It is where mlxd downloads to, and the only place it deletes from."""

import fcntl
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...protocol.checkpoint import model_files
from ..catalog.catalog import Catalog
from ..catalog.discovery import find_models, hugging_face_cache, search_folders
from ..config.edit import own_tables
from ..config.file import suggestion
from ..config.schema import Config
from ..home import Home
from . import LibraryError, NotFound
from .names import hub_name, names_a_part, split_name


@dataclass(frozen=True)
class StoredModel:
    """Every revision of a repository in the cache, or of one variant in it."""

    repository: Path
    variant: str = ""

    @property
    def folders(self) -> list[Path]:
        if not self.variant:
            return [self.repository]
        return [folder for folder in self.repository.glob("snapshots/*/*/") if folder.name == self.variant]

    def holds(self, model_folder: str) -> bool:
        path, root = Path(model_folder), self.repository.resolve()
        return path.is_relative_to(root) and self.variant in ("", *path.relative_to(root).parts[2:3])

    def dependents(self, name: str, catalog: Catalog) -> list[str]:
        """The names, other than its own, that need its files: as weights, a named drafter or an adapter."""
        names = []
        for model in catalog.models.values():
            load, adapter = model.load, model.adapter
            folders = filter(
                None, (load.folder, load.draft_folder, load.mtp_path, adapter and adapter.folder)
            )
            if split_name(model.name)[0] != split_name(name)[0] and any(map(self.holds, folders)):
                names.append(model.name)
        return names

    @property
    def own_blobs(self) -> set[Path]:
        """A variant's blobs, less those that others link to. Variants usually share their tokenizer."""
        own, others, folders = set[Path](), set[Path](), self.folders
        for link in self.repository.glob("snapshots/**/*"):
            blob = self.repository / "blobs" / link.readlink().name if link.is_symlink() else link
            if blob.is_file():
                (own if any(map(link.is_relative_to, folders)) else others).add(blob)
        return own - others

    @property
    def size(self) -> int:
        return sum(map(os.path.getsize, self.own_blobs)) if self.variant else size_on_disk(self.repository)


def repository_folder(name: str) -> Path:
    return hugging_face_cache() / f"models--{name.replace('/', '--')}"


def downloaded() -> dict[str, Path]:
    """The cache's repositories by name, whole or not."""
    folders = hugging_face_cache().glob("models--*")
    return {folder.name.removeprefix("models--").replace("--", "/"): folder for folder in folders}


def stored_variants(repository: str) -> set[str]:
    return {folder.name for folder in repository_folder(repository).glob("snapshots/*/*/")}


def find_stored(name: str) -> StoredModel | None:
    """The name is looked up, so that it cannot point outside the cache.

    A variant with nothing else beside it stands for its whole repository.
    """
    repository, variant = split_name(name)
    if not (folder := downloaded().get(repository)):
        return None
    if variant and variant not in stored_variants(repository):
        return None
    has_others = any(entry.name != variant for entry in folder.glob("snapshots/*/[!.]*"))
    return StoredModel(folder, variant if has_others else "")


def removable_tables(text: str, config: Config, catalog: Catalog) -> set[str]:
    """The tables that mlxd made in the config's `text` with no files to delete: profiles, and lost models."""
    return {name for name in own_tables(text) if config.models[name].model or name in catalog.missing}


def removable(reference: str, config: Config, home: Home) -> StoredModel:
    """What `mlxd rm` would delete. Raises `LibraryError` for anything that is not mlxd's to delete."""
    name = hub_name(reference)
    for owner, table in config.models.items():
        if name in table.aliases or (name == owner and table.model not in (None, name)):
            target = table.model or owner
            raise LibraryError(f"{name} is config.toml's name for {target}: remove that, or edit the file")
    on_disk = find_models(search_folders(config, home))
    if stored := find_stored(name):
        # A subfolder such as `1_Pooling` is no variant, and its model needs it.
        if names_a_part(reference) or (split_name(name)[1] and name not in on_disk):
            raise LibraryError(f"{reference[:200]} is a part of a model, which can only be deleted whole")
        return stored
    if name in on_disk:
        raise LibraryError(
            f"{name} is in {on_disk[name]}, which belongs to you or to another app. "
            "mlxd deletes only from the Hugging Face cache"
        )
    raise NotFound(f"no downloaded model is named {name[:200]!r}{suggestion(name[:200], downloaded())}")


def was_altered(model_folder: Path) -> bool:
    """Whether weights in a snapshot were written to after their download, which ends by linking to them."""
    with suppress(OSError, ValueError):
        links = (model_folder / name for name in model_files(model_folder).weights)
        return any(link.stat().st_mtime_ns > link.lstat().st_mtime_ns for link in links)
    return True


def sweep_partial_files() -> None:
    """Deletes what killed downloads have left anywhere in the cache.

    The Hub's library writes to `HASH.RANDOM.incomplete`, which it never resumes, while it holds `HASH.lock`.
    """
    cache = hugging_face_cache()
    for partial in cache.glob("models--*/blobs/*.????????.incomplete"):
        lock = cache / ".locks" / partial.parent.parent.name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError):  # above all, that a running download holds the lock
            if lock.exists():
                with lock.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


def size_on_disk(repository: Path) -> int:
    if repository.is_symlink():  # only the link is deleted
        return 0
    files = {os.path.realpath(path) for path in repository.rglob("*") if path.is_file()}
    return sum(map(os.path.getsize, files))
