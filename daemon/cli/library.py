"""`mlxd pull`, `search` and `rm`."""

import dataclasses

import click

from ..catalog.builder import build_catalog
from ..catalog.catalog import Catalog
from ..config.edit import own_tables, replace_file, with_table
from ..config.file import read_config, read_text
from ..config.units import format_size
from ..home import Home
from ..library import hub
from ..library.fit import memory_budget
from ..library.names import hub_name
from ..library.remove import remove
from ..library.stored import StoredModel, downloaded, find_stored, removable, sweep_partial_files
from .client import own_daemon, own_key_option
from .display import json_option, print_json, print_table, printable, spinner, warn
from .download import download


@click.command()
@click.argument("name")
@click.option("--quiet", is_flag=True, help="Show only the progress bar.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even if it cannot fit or load.")
@click.option("--no-drafter", is_flag=True, help="Do not fetch the drafter that is published for it.")
@json_option
def pull(name: str, quiet: bool, yes: bool, no_drafter: bool, as_json: bool) -> None:
    """Download NAME, such as mlx-community/Qwen3-4B-4bit or its address, to the Hugging Face cache.

    OWNER/MODEL/4bit picks a subfolder. Run it again to finish a download, to repair damaged files or to get
    the latest revision. For a gated model, set HF_TOKEN.
    """
    done = download(hub_name(name), yes, drafter=not no_drafter)
    if as_json:
        print_json({"name": done.name, "folder": done.folder, "size": done.size})
    elif not quiet:
        click.echo(printable(f"{done.name} ({format_size(done.size)}) is in {done.folder}"))


@click.command()
@click.argument("words", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1, 100), default=15, show_default=True, metavar="N")
@json_option
def search(words: tuple[str, ...], limit: int, as_json: bool) -> None:
    """Find the MLX conversions on Hugging Face that have all these WORDS in their name."""
    wanted = " ".join(words).replace(":", " ").split()
    if not wanted:
        raise click.UsageError("Give a word to search for.")
    budget = memory_budget(read_config(Home.find()))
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

    A running server unloads it first. A model in any other folder is left alone.
    """
    home, daemon = Home.find(), own_daemon(api_key)
    config = read_config(home)
    targets = {hub_name(model): removable(model, config, home) for model in models}
    before = build_catalog(config, home)
    for name, stored in targets.items():
        if names := stored.dependents(name, before):
            warn(printable(f"These names need {name}, and will stop working: {', '.join(names)}"))
        question = f"Delete {printable(name)} ({format_size(stored.size)}) from {stored.repository.parent}?"
        if not yes:
            click.confirm(question, abort=True, err=True)
        cards = daemon.get("/admin/status")["models"] if daemon else []
        for card in {card["worker"]: card for card in cards}.values():  # names can share a worker
            if daemon and stored.holds(card["folder"]):
                with spinner(f"Unloading {card['name']}, once its requests have ended"):
                    daemon.post("/admin/unload", {"model": card["name"]})
        # Once its other variants are deleted, this name stands for the whole repository.
        size = remove(find_stored(name) or stored, home)
        click.echo(f"Deleted {printable(name)}, {format_size(size)}.")
        if name in own_tables(text := read_text(home)):  # it would show as a missing model
            replace_file(home.config, text, with_table(text, name, None))
        if daemon:
            daemon.post("/admin/rescan", {})
    sweep_partial_files()
    unused = _drafters(before) - _drafters(build_catalog(config, home))
    for name, repository in downloaded().items():
        if any(map((stored := StoredModel(repository)).holds, unused)):
            size = format_size(stored.size)
            click.echo(printable(f"No model uses its drafter now. To free {size} more: mlxd rm {name}"))


def _drafters(catalog: Catalog) -> set[str]:
    return {folder for model in catalog.models.values() for folder in model.load.found_drafters}
