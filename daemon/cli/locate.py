"""From what the user typed to a model's folder."""

import os
from contextlib import suppress
from pathlib import Path

import click

from ..config.catalog import build_catalog
from ..config.checkpoint import Unusable, read_checkpoint
from ..config.discovery import find_models, search_folders
from ..config.file import read_config, suggestion
from ..home import Home
from .children import MLXD, child


def locate_all(references: tuple[str, ...]) -> dict[str, Path]:
    """Folders by the name to serve them under. An alias stands for the name that it belongs to."""
    tables = read_config(Home.find()).models
    owners = {alias: name for name, table in tables.items() for alias in table.aliases}
    folders = {}
    for reference in references:
        try:
            folder = locate(reference)
        except click.ClickException:
            if len(references) == 1:
                raise
            folder = Path(reference).expanduser().absolute()  # it may come back, and must not stop the rest
        folders[owners.get(reference, reference)] = folder
    return folders


def locate(reference: str) -> Path:
    """The folder of a model that is on disk, or else of a Hugging Face name, which is downloaded."""
    if folder := find_on_disk(reference):
        return folder
    if reference.startswith(("/", ".", "~")):
        raise click.ClickException(f"There is no folder {reference}")
    # In a process of its own, so that the Hub's libraries do not stay in the daemon's memory.
    with child([*MLXD, "pull", "--quiet", "--", reference]) as pull:
        if pull.wait() == 0 and (folder := find_on_disk(reference)):
            return folder
    home = Home.find()
    hint = suggestion(reference, build_catalog(read_config(home), home).models)
    raise click.ClickException(f"No model named {reference!r} is on this machine{hint}")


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
