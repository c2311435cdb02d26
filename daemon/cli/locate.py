"""From what the user typed to a model's folder."""

import os
from contextlib import suppress
from pathlib import Path

import click

from ..catalog.builder import build_catalog
from ..catalog.catalog import ServedModel
from ..catalog.checkpoint import Unusable, other_format, read_checkpoint
from ..catalog.discovery import find_models, search_folders
from ..config.file import read_config, suggestion
from ..home import Home
from ..library import LibraryError
from ..library.names import hub_name, names_like
from .answer import aside
from .client import Daemon
from .display import printable, warn
from .download import download


def locate_all(
    references: tuple[str, ...], budget: int | None = None, drafter: bool = True
) -> dict[str, Path]:
    """Folders by the name to serve them under. An alias stands for the name that it belongs to."""
    tables = read_config(Home.find()).models
    owners = {alias: name for name, table in tables.items() for alias in table.aliases}
    folders = {}
    for typed in references:
        reference = typed if is_path(typed) or hub_name(typed) != typed else served_name(typed)
        try:
            folder = locate(reference, budget, drafter)
        except click.ClickException as error:
            if len(references) == 1:
                raise
            warn(error.message)
            # Its disk may return, and the other models still start.
            folder = Path(reference).expanduser().absolute()
        folders[owners.get(reference, reference)] = folder
    return folders


def locate(reference: str, budget: int | None = None, drafter: bool = True) -> Path:
    """The folder of a model on disk, or else of a Hugging Face name or address, which is downloaded.

    With `drafter`, its drafter is downloaded too, unless the config would leave that unused.
    """
    if folder := find_on_disk(reference):
        return folder
    if is_path(reference):
        raise click.ClickException(f"There is no folder {reference}")
    if folder := find_on_disk(name := served_name(reference)):
        return folder
    config = read_config(Home.find())
    table = config.models.get(name)
    settings = config.defaults.model_copy(update=table.stated() if table else None)
    used = settings.speculation and settings.find_drafters and not settings.draft_model
    try:
        return Path(download(name, budget=budget, drafter=drafter and used).folder)
    except LibraryError as error:
        hint = suggestion(name, models_on_disk())
        message = f"No model named {name!r} is on this machine{hint}. {error}"
        raise click.ClickException(printable(message)) from None


def served_name(reference: str, daemon: Daemon | None = None) -> str:
    """The full name of the one model that `reference` matches. With no match, it may be one to download."""
    if daemon and daemon.offers(reference):
        return reference
    if is_path(reference):  # made absolute, since the next command may run in another working directory
        return str(Path(reference).expanduser().resolve())
    names = [card["name"] for card in daemon.get("/admin/status")["models"]] if daemon else []
    if not daemon or daemon.owner_key:
        catalog = build_catalog(read_config(Home.find()), Home.find())
        names += [*catalog.models, *catalog.missing, *catalog.unusable]
    name = hub_name(reference)
    if name in names or os.path.exists(name) or not (matches := names_like(name, names)):
        return name
    if len(matches) > 1:
        raise click.ClickException(printable(f"Several models match {name!r}: {', '.join(matches)}"))
    aside(printable(f"Using {matches[0]}"))
    return matches[0]


def is_path(reference: str) -> bool:
    return reference.startswith(("/", ".", "~"))


def models_on_disk() -> dict[str, ServedModel]:
    home = Home.find()
    return build_catalog(read_config(home), home).models


def find_on_disk(reference: str) -> Path | None:
    """`reference` is a name from the config, a folder, or the name of a model that was downloaded."""
    home = Home.find()
    config = read_config(home)
    for name, table in config.models.items():
        if reference in table.aliases or (reference == name and table.model):
            catalog = build_catalog(config, home)
            if cause := catalog.missing.get(reference):
                raise click.ClickException(f"{reference} cannot be loaded: {cause}")
            return catalog.models[reference].checkpoint.folder
    if os.path.exists(path := os.path.expanduser(reference)):
        return Path(path).absolute()
    if folder := find_models(search_folders(config, home)).get(reference):
        if cause := other_format(folder):
            raise click.ClickException(printable(cause))
        with suppress(Unusable):  # a download that was cut short
            return read_checkpoint(folder).folder
    return None
