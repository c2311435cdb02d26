"""Finds the models that are already on this machine."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from ..config.schema import Config
from ..home import Home
from .checkpoint import is_whole
from .deadline import read_in_time
from .variants import NO_ROOT_MODEL, place_in_cache, variants_in

_DEPTH = 2  # MODEL or PUBLISHER/MODEL


def is_path(reference: str) -> bool:
    """Otherwise it is a model's name, or failing that a relative path."""
    return reference.startswith(("/", ".", "~"))


def absolute(path: str, home: Home) -> Path:
    """A path from the config, where relative ones start at the config's own folder."""
    return home.root / os.path.expanduser(path)


def search_folders(config: Config, home: Home) -> list[Path]:
    """Where to look. Of two models with one name, the one in the earlier folder is served."""
    configured = [absolute(folder, home) for folder in config.model_folders]
    return [*configured, hugging_face_cache(), *_lm_studio_folders(), *_omlx_folders()]


def find_models(folders: list[Path]) -> dict[str, Path]:
    """Every folder that looks like a model, by name."""
    found: dict[str, Path] = {}
    for root in folders:
        with suppress(TimeoutError):
            for name, folder in read_in_time(_models_under, root):
                found.setdefault(name, folder)
    return found


def _models_under(root: Path) -> list[tuple[str, Path]]:
    return list(_walk(root, ()))


def _walk(folder: Path, names: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    # One unreadable folder must not hide the others.
    with suppress(OSError, ValueError):
        name = "/".join(names) or folder.name
        if folder.name.startswith("models--"):
            yield from _repository_models(folder)
        elif len(names) == _DEPTH and not _has_weights(folder) and (variants := variants_in(folder)):
            yield name, _first_whole([folder / variant for variant in variants])
            yield from ((f"{name}/{variant}", folder / variant) for variant in variants)
        elif _is_model(folder, len(names)):
            yield name, folder
        elif len(names) < _DEPTH:
            for child in sorted(folder.iterdir()):
                if not child.name.startswith(".") and child.name != "blobs" and child.name.isprintable():
                    yield from _walk(child, (*names, child.name))


def _is_model(folder: Path, depth: int) -> bool:
    """A folder with only a config or GGUF files counts too, so that the user learns why it is not offered.

    One that may hold other models does not, since a stray file must not hide those.
    """
    has_config = (folder / "config.json").exists()
    if (folder / "modules.json").exists() or (has_config and _has_weights(folder)):
        return True
    holds_others = not depth or (depth < _DEPTH and any(folder.glob("*/config.json")))
    return not holds_others and (has_config or any(folder.glob("*.gguf")))


def _repository_models(repository: Path) -> Iterator[tuple[str, Path]]:
    name, snapshots = repository.name.removeprefix("models--").replace("--", "/"), _snapshots(repository)
    variants = dict.fromkeys(variant for snapshot in snapshots for variant in variants_in(snapshot))
    folders = [_revision(snapshots, variant) for variant in variants]
    roots = [root for root in snapshots if not variants or (root / "config.json").exists()]
    recent = set(takewhile(lambda snapshot: not (snapshot / NO_ROOT_MODEL).exists(), snapshots))
    outdated = set(roots) - recent  # their model has since moved into a variant
    yield name, _first_whole(sorted(roots + folders, key=outdated.__contains__) or [repository])
    yield from ((f"{name}/{folder.name}", folder) for folder in folders)


def current_revision(folder: Path) -> Path:
    """For a model in the Hugging Face cache, the revision that its name stands for now."""
    with suppress(OSError, IndexError):  # it may have been deleted
        if place := place_in_cache(folder):
            repository, variant = place
            if variant:
                return _revision(_snapshots(repository), variant)
            return next(_repository_models(repository))[1]
    return folder


def _snapshots(repository: Path) -> list[Path]:
    """`main` first, and then the latest."""
    snapshots = sorted((repository / "snapshots").glob("*/"), key=os.path.getmtime, reverse=True)
    with suppress(FileNotFoundError):
        main = (repository / "refs/main").read_text("utf-8").strip()
        snapshots.sort(key=lambda snapshot: snapshot.name != main)
    return snapshots


def _revision(snapshots: list[Path], variant: str) -> Path:
    """Other programs move `main` on before its weights have arrived, so only a whole revision counts."""
    return _first_whole([folder for snapshot in snapshots if (folder := snapshot / variant).is_dir()])


def _first_whole(folders: list[Path]) -> Path:
    """If none is whole, the first, so that the user is told what it lacks."""
    return next(filter(is_whole, folders), folders[0]) if len(folders) > 1 else folders[0]


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def hugging_face_cache() -> Path:
    # The Hub's own rule, repeated because importing its library costs the daemon 20 MB.
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(hub)))


def _lm_studio_folders() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8").strip()))
    moved = [_setting(home / "settings.json", "downloadsFolder") for home in homes]
    return _paths(*moved) + [home / "models" for home in homes]


def _omlx_folders() -> list[Path]:
    settings = Path.home() / ".omlx/settings.json"
    several = _setting(settings, "model", "model_dirs")
    return _paths(
        os.environ.get("OMLX_MODEL_DIR"),
        *(several if isinstance(several, list) else []),
        _setting(settings, "model", "model_dir"),
        "~/.omlx/models",
    )


def _setting(file: Path, *keys: str) -> object:
    """A value from another program's settings, which may be missing or have any shape."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        value = json.loads(file.read_bytes())
        for key in keys:
            value = value[key]
        return value


def _paths(*values: object) -> list[Path]:
    return [Path(os.path.expanduser(value)) for value in values if value and isinstance(value, str)]
