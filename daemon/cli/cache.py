"""`mlxd cache`. It is safe beside a running daemon, as workers treat a deleted file as a cache miss."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from ...protocol.cache_folder import ENTRY_SUFFIX, labelled_model
from ..config.units import format_size
from ..home import Home
from .display import json_option, print_json, print_result, print_table
from .local import Local
from .locate import find_on_disk


@dataclass(frozen=True)
class ModelCache:
    """The entries of one set of weights and KV settings."""

    folder: Path
    model_folder: str | None
    entries: int
    size: int
    last_used: float


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """Show or clear the prompts that are cached on disk."""
    if context.invoked_subcommand is None:
        context.invoke(show, as_json=as_json)


@cache.command()
@json_option
def show(as_json: bool) -> None:
    """Show how much each model has cached. This is the default."""
    local = Local()
    home, config, caches = local.home, local.config, _model_caches(local.home)
    names = {str(path.resolve()): name for name, path in local.folders.items()}
    models = [names.get(cached.model_folder or "", cached.model_folder) for cached in caches]
    size = sum(cached.size for cached in caches)
    if as_json:
        listed = [{"model": model} | asdict(cached) for model, cached in zip(models, caches, strict=True)]
        print_json({"folder": home.cache, "size": size, "limit": config.disk_cache_size, "models": listed})
        return
    if caches:
        rows = (
            (model, s.entries, format_size(s.size), time.strftime("%F %R", time.localtime(s.last_used)))
            for model, s in zip(models, caches, strict=True)
        )
        print_table(("MODEL", ">ENTRIES", ">SIZE", "LAST USED"), rows)
        click.echo()
    click.echo(f"{format_size(size)} of {format_size(config.disk_cache_size)}, in {home.cache}")


@cache.command()
@click.argument("model", required=False)
@json_option
def clear(model: str | None, as_json: bool) -> None:
    """Delete what MODEL has cached on disk, or what every model has.

    A loaded model keeps what it has in memory until it is unloaded.
    """
    caches = _model_caches(Home.find())
    if model:
        folder = str((find_on_disk(model) or Path(model)).resolve())  # its weights may have been deleted
        caches = [cached for cached in caches if cached.model_folder == folder]
        if not caches:
            raise click.ClickException(f"Nothing is cached for {model}")
    for cached in caches:
        for entry in cached.folder.glob(f"*{ENTRY_SUFFIX}"):
            entry.unlink(missing_ok=True)
    entries, size = sum(cached.entries for cached in caches), sum(cached.size for cached in caches)
    deleted = f"Deleted {entries} {'entry' if entries == 1 else 'entries'}, {format_size(size)}."
    print_result(as_json, {"entries": entries, "size": size}, deleted)


def _model_caches(home: Home) -> list[ModelCache]:
    caches = []
    for folder in home.cache.glob("*/"):
        files = []
        for entry in folder.glob(f"*{ENTRY_SUFFIX}"):
            with suppress(FileNotFoundError):  # a worker has just evicted it
                files.append(entry.stat())
        if files:
            size, last_used = sum(file.st_size for file in files), max(file.st_mtime for file in files)
            caches.append(ModelCache(folder, labelled_model(folder), len(files), size, last_used))
    return sorted(caches, key=lambda cached: -cached.size)
