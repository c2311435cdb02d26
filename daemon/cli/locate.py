"""From what the user typed to a model's folder."""

import os
from pathlib import Path

import click

from ..catalog.checkpoint import is_whole, other_format
from ..catalog.discovery import is_path
from ..config.file import spelled_as, suggestion
from ..library import LibraryError
from ..library.names import hub_name, names_like
from .client import Daemon
from .display import aside, printable, warn
from .download import download
from .local import Local


def locate_all(
    references: tuple[str, ...], budget: int | None = None, drafter: bool = True
) -> dict[str, Path]:
    """Folders by the name to serve them under. An alias stands for the name that it belongs to."""
    owners, folders = Local().config.alias_owners, {}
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
    config = Local().config
    table = config.models.get(name)
    settings = config.defaults.model_copy(update=table.stated() if table else None)
    used = settings.speculation and settings.find_drafters and not settings.draft_model
    try:
        return Path(download(name, budget=budget, drafter=drafter and used).folder)
    except LibraryError as error:
        hint = suggestion(name, Local().catalog.models)
        message = f"No model named {name!r} is on this machine{hint}. {error}"
        raise click.ClickException(printable(message)) from None


def served_name(reference: str, daemon: Daemon | None = None) -> str:
    """The full name of the one model that `reference` matches. With no match, it may be one to download."""
    if daemon and daemon.offers(reference):
        return reference
    if is_path(reference):  # made absolute, since the next command may run in another working directory
        return str(Path(reference).expanduser().resolve())
    names = list(daemon.cards()) if daemon else []
    if not daemon or daemon.owner_key:
        names += Local().catalog.entries
    name = hub_name(reference)
    if name in names or os.path.exists(name) or not (matches := names_like(name, names)):
        return name
    if len(matches) > 1:
        raise click.ClickException(printable(f"Several models match {name!r}: {', '.join(matches)}"))
    aside(f"Using {matches[0]}")
    return matches[0]


def find_on_disk(reference: str) -> Path | None:
    """`reference` is a name from the config, a folder, or the name of a model that was downloaded."""
    local = Local()
    reference = spelled_as(reference, {*local.config.models, *local.config.alias_owners})
    table = local.config.models.get(reference)
    if (table and table.model) or reference in local.config.alias_owners:
        if cause := local.catalog.missing.get(reference):
            raise click.ClickException(f"{reference} cannot be loaded: {cause}")
        return local.catalog.models[reference].checkpoint.folder
    if os.path.exists(path := os.path.expanduser(reference)):
        return Path(path).absolute()
    name = reference if reference in local.folders else reference.removesuffix(":latest")
    folder = local.folders.get(spelled_as(name, local.folders))
    if folder and (cause := other_format(folder)):
        raise click.ClickException(printable(cause))
    # A download may have been cut short. A link is not resolved, so that a server follows it when it moves.
    return folder.absolute() if folder and is_whole(folder) else None
