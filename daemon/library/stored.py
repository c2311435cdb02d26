"""The models in the Hugging Face cache. It is where mlxd downloads to, and the only place it deletes from."""

import os
from pathlib import Path

from ..config.discovery import find_models, hugging_face_cache, search_folders
from ..config.file import suggestion
from ..config.schema import Config
from ..home import Home
from . import LibraryError, NotFound
from .names import hub_name, names_a_part


def repository_folder(name: str) -> Path:
    return hugging_face_cache() / f"models--{name.replace('/', '--')}"


def downloaded() -> dict[str, Path]:
    """The cache's repositories by name, whole or not."""
    folders = hugging_face_cache().glob("models--*")
    return {folder.name.removeprefix("models--").replace("--", "/"): folder for folder in folders}


def removable(reference: str, config: Config, home: Home) -> Path:
    """The repository to delete. The name is looked up, and never made into a path."""
    name, repositories = hub_name(reference), downloaded()
    for owner, table in config.models.items():
        if name in table.aliases or (name == owner and table.model not in (None, name)):
            target = table.model or owner
            raise LibraryError(f"{name} is config.toml's name for {target}: remove that, or edit the file")
    if name in repositories:
        if names_a_part(reference):
            raise LibraryError(f"{reference[:200]} is a part of {name}, which can only be deleted whole")
        return repositories[name]
    on_disk = find_models(search_folders(config, home))
    if name in on_disk:
        raise LibraryError(
            f"{name} is in {on_disk[name]}, which belongs to you or to another app. "
            "mlxd deletes only from the Hugging Face cache"
        )
    raise NotFound(f"no downloaded model is named {name[:200]!r}{suggestion(name, repositories)}")


def holds(repository: Path, model_folder: str) -> bool:
    return Path(model_folder).is_relative_to(repository.resolve())


def size_on_disk(repository: Path) -> int:
    if repository.is_symlink():  # only the link is deleted
        return 0
    files = {os.path.realpath(path) for path in repository.rglob("*") if path.is_file()}
    return sum(map(os.path.getsize, files))
