"""Finds the models that are already on this machine."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..home import Home
from .checkpoint import Unusable, read_checkpoint
from .deadline import read_in_time
from .schema import Config

_DEPTH = 2  # MODEL or PUBLISHER/MODEL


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
        if folder.name.startswith("models--"):
            yield folder.name.removeprefix("models--").replace("--", "/"), _snapshot(folder)
        elif (
            (folder / "config.json").exists() or (folder / "modules.json").exists() or _is_gguf(folder, names)
        ):
            yield "/".join(names) or folder.name, folder
        elif len(names) < _DEPTH:
            for child in sorted(folder.iterdir()):
                if not child.name.startswith(".") and child.name != "blobs" and child.name.isprintable():
                    yield from _walk(child, (*names, child.name))


def _is_gguf(folder: Path, names: tuple[str, ...]) -> bool:
    """Found only so that its owner is told why it is not offered. A stray file must not hide real models."""
    return bool(names) and any(folder.glob("*.gguf")) and not any(folder.glob("*/config.json"))


def current_revision(folder: Path) -> Path:
    """For a snapshot in the Hugging Face cache, the one that its repository's name stands for now."""
    repository = folder.parent.parent
    in_cache = folder.parent.name == "snapshots" and repository.name.startswith("models--")
    with suppress(OSError):
        return _snapshot(repository) if in_cache else folder
    return folder


def _snapshot(repository: Path) -> Path:
    """The main revision, or else the latest whole one. `main` moves on before its weights have arrived."""
    snapshots = sorted((repository / "snapshots").glob("*/"), key=os.path.getmtime, reverse=True)
    with suppress(FileNotFoundError):
        main = (repository / "refs/main").read_text().strip()
        snapshots.sort(key=lambda snapshot: snapshot.name != main)
    if len(snapshots) > 1:
        for snapshot in snapshots:
            with suppress(Unusable):
                read_checkpoint(snapshot)
                return snapshot
    return snapshots[0] if snapshots else repository


def hugging_face_cache() -> Path:
    # The Hub's own rule, repeated because importing its library costs the daemon 20 MB.
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(hub)))


def _lm_studio_folders() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text().strip()))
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
