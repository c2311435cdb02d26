"""From what the user typed to a model's folder."""

import os
from contextlib import suppress
from pathlib import Path

import click

from ..catalog.builder import build_catalog
from ..catalog.catalog import ServedModel
from ..catalog.checkpoint import Unusable, read_checkpoint
from ..catalog.discovery import find_models, search_folders
from ..config.file import read_config, suggestion
from ..home import Home
from ..library import LibraryError
from ..library.names import hub_name
from .display import printable, warn
from .download import download


def locate_all(
    references: tuple[str, ...], budget: int | None = None, drafter: bool = True
) -> dict[str, Path]:
    """Folders by the name to serve them under. An alias stands for the name that it belongs to."""
    tables = read_config(Home.find()).models
    owners = {alias: name for name, table in tables.items() for alias in table.aliases}
    folders = {}
    for reference in references:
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
    name = hub_name(reference)
    if folder := find_on_disk(reference) or find_on_disk(name):
        return folder
    if is_path(reference):
        raise click.ClickException(f"There is no folder {reference}")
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
        with suppress(Unusable):  # a download that was cut short
            return read_checkpoint(folder).folder
    return None
