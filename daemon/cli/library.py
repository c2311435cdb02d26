"""`mlxd pull`, `search` and `rm`."""

import dataclasses
from contextlib import suppress

import click

from ..catalog.builder import build_catalog, check_edit
from ..catalog.catalog import Catalog
from ..config.edit import own_tables, replace_file, with_table
from ..config.file import parse_config, read_text
from ..config.units import format_size
from ..home import Home
from ..library import hub
from ..library.names import hub_name
from ..library.remove import remove
from ..library.stored import (
    StoredModel,
    downloaded,
    find_stored,
    removable,
    removable_tables,
    sweep_partial_files,
)
from .client import Daemon, find_daemon, own_daemon, own_key_option
from .display import json_option, print_json, print_table, printable, say, spinner, warn
from .download import download
from .local import Local

_RESCAN_SECONDS = 10  # twice what a server waits for its scan. One that is suspended never answers


@click.command()
@click.argument("name")
@click.option("--quiet", is_flag=True, help="Show only the progress bar.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even if it cannot fit or load.")
@click.option("--no-drafter", is_flag=True, help="Do not fetch the drafter that is published for it.")
@own_key_option
@json_option
def pull(name: str, quiet: bool, yes: bool, no_drafter: bool, api_key: str | None, as_json: bool) -> None:
    """Download NAME, such as mlx-community/Qwen3-4B-4bit or its address, to the Hugging Face cache.

    OWNER/MODEL/4bit picks a subfolder. Run it again to finish a download, to repair damaged files or to get
    the latest revision. For a gated model, set HF_TOKEN.
    """
    done = download(hub_name(name), yes, drafter=not no_drafter)
    if daemon := find_daemon(None, api_key):
        # A server spaces its scans out, so a script's next request could come before it finds the model.
        with suppress(click.ClickException):
            daemon.post("/admin/rescan", {}, _RESCAN_SECONDS)
    if as_json:
        print_json({"name": done.name, "folder": done.folder, "size": done.size})
    elif not quiet:
        say(f"{done.name} ({format_size(done.size)}) is in {done.folder}")


@click.command()
@click.argument("words", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1, 100), default=15, show_default=True, metavar="N")
@json_option
def search(words: tuple[str, ...], limit: int, as_json: bool) -> None:
    """Find the MLX conversions on Hugging Face that have all these WORDS in their name."""
    wanted = " ".join(words).replace(":", " ").split()
    if not wanted:
        raise click.UsageError("Give a word to search for.")
    budget = Local().budget
    with spinner("Searching"):
        found = hub.search(wanted, budget, limit)
    if as_json:
        print_json([dataclasses.asdict(model) for model in found])
    elif found:
        rows = (
            (model.name, format_size(model.size), f"{model.downloads:,}", model.verdict) for model in found
        )
        print_table(("NAME", ">SIZE", ">DOWNLOADS", f"IN {format_size(budget)}"), rows)
    else:
        click.echo("No MLX conversion has all those words in its name.")


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@own_key_option
def rm(models: tuple[str, ...], yes: bool, api_key: str | None) -> None:
    """Delete MODEL from the Hugging Face cache, with the prompts that are cached for it.

    A running server unloads it first. A model in any other folder is left alone. MODEL may also be a profile
    that mlxd made, and then no weights are deleted.
    """
    local, daemon = Local(), own_daemon(api_key)
    targets = {hub_name(model): _find_removable(model, local) for model in models}
    drafters_before = _drafters(local.catalog)
    for name, stored in targets.items():
        if stored:
            _remove_files(name, stored, local, daemon, yes)
        else:
            _remove_profile(name.removesuffix(":latest"), local.home, yes)
        if daemon:
            daemon.post("/admin/reload" if Local().config != local.config else "/admin/rescan", {})
    sweep_partial_files()
    unused = drafters_before - _drafters(Local().catalog)
    for name, repository in downloaded().items():
        if any(map((stored := StoredModel(repository)).holds, unused)):
            say(f"No model uses its drafter now. To free {format_size(stored.size)} more: mlxd rm {name}")


def _find_removable(reference: str, local: Local) -> StoredModel | None:
    """None where there is only a table to delete."""
    name = hub_name(reference).removesuffix(":latest")
    if name in removable_tables(read_text(local.home), local.config, local.catalog) and not find_stored(name):
        return None
    return removable(reference, local.config, local.home)


def _remove_profile(name: str, home: Home, yes: bool) -> None:
    edited = with_table(text := read_text(home), name, None)
    check_edit(name, Local().catalog, build_catalog(parse_config(edited, home), home))
    if not yes:
        click.confirm(f"Delete the profile {printable(name)} from {home.config}?", abort=True, err=True)
    replace_file(home.config, text, edited)
    say(f"Deleted the profile {name}.")


def _remove_files(name: str, stored: StoredModel, local: Local, daemon: Daemon | None, yes: bool) -> None:
    if names := stored.dependents(name, local.catalog):
        warn(f"These names need {name}, and will stop working: {', '.join(names)}")
    question = f"Delete {printable(name)} ({format_size(stored.size)}) from {stored.repository.parent}?"
    if not yes:
        click.confirm(question, abort=True, err=True)
    for card in daemon.cards().values() if daemon else ():
        if daemon and card["name"] == card["worker"] and stored.holds(card["folder"]):
            with spinner(f"Unloading {card['name']}, once its requests have ended"):
                daemon.post("/admin/unload", {"model": card["name"]})
    # Once its other variants are deleted, this name stands for the whole repository.
    say(f"Deleted {name}, {format_size(remove(find_stored(name) or stored, local.home))}.")
    if name in own_tables(text := read_text(local.home)):  # it would show as a missing model
        replace_file(local.home.config, text, with_table(text, name, None))


def _drafters(catalog: Catalog) -> set[str]:
    return {folder for model in catalog.models.values() for folder in model.load.found_drafters}
