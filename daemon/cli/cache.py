"""`mlxd cache`. Safe beside a running daemon, whose workers take a file that has gone for a miss."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from ...protocol.cache_folder import ENTRY_SUFFIX, LABEL_FILE
from ..config.discovery import find_models, search_folders
from ..config.file import read_config
from ..config.units import format_size
from ..home import Home
from .display import json_option, print_json, print_table
from .locate import find_on_disk


@dataclass(frozen=True)
class Shelf:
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
    home = Home.find()
    config, shelves = read_config(home), _shelves(home)
    names = {str(path.resolve()): name for name, path in find_models(search_folders(config, home)).items()}
    models = [names.get(shelf.model_folder or "", shelf.model_folder) for shelf in shelves]
    size = sum(shelf.size for shelf in shelves)
    if as_json:
        listed = [{"model": model} | asdict(shelf) for model, shelf in zip(models, shelves, strict=True)]
        print_json({"folder": home.cache, "size": size, "limit": config.disk_cache_size, "models": listed})
        return
    if shelves:
        rows = (
            (model, s.entries, format_size(s.size), time.strftime("%F %R", time.localtime(s.last_used)))
            for model, s in zip(models, shelves, strict=True)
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
    shelves = _shelves(Home.find())
    if model:
        folder = str((find_on_disk(model) or Path(model)).resolve())  # its weights may have been deleted
        shelves = [shelf for shelf in shelves if shelf.model_folder == folder]
        if not shelves:
            raise click.ClickException(f"Nothing is cached for {model}")
    for shelf in shelves:
        for entry in shelf.folder.glob(f"*{ENTRY_SUFFIX}"):
            entry.unlink(missing_ok=True)
    entries, size = sum(shelf.entries for shelf in shelves), sum(shelf.size for shelf in shelves)
    if as_json:
        print_json({"entries": entries, "size": size})
    else:
        click.echo(f"Deleted {entries} {'entry' if entries == 1 else 'entries'}, {format_size(size)}.")


def _shelves(home: Home) -> list[Shelf]:
    shelves = []
    for folder in home.cache.glob("*/"):
        files, model_folder = [], None
        for entry in folder.glob(f"*{ENTRY_SUFFIX}"):
            with suppress(FileNotFoundError):  # a worker has just evicted it
                files.append(entry.stat())
        with suppress(FileNotFoundError):
            model_folder = (folder / LABEL_FILE).read_text(errors="replace").removesuffix("\n")
        if files:
            size, last_used = sum(file.st_size for file in files), max(file.st_mtime for file in files)
            shelves.append(Shelf(folder, model_folder, len(files), size, last_used))
    return sorted(shelves, key=lambda shelf: -shelf.size)
