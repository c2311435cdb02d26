"""`mlxd list`, `ps`, `load` and `unload`."""

import math
import time
from collections.abc import Iterable
from typing import Any

import click

from ..config.units import format_size, parse_duration
from .client import Daemon, address_options, find_daemon, with_daemon
from .display import json_option, print_json, print_result, print_table, printable, spinner, warn
from .download import no_models_yet
from .local import CARD_KEYS, Local, card_on_disk
from .locate import served_name
from .ready import load_model
from .splits import PART_HEADERS, part_row


@click.command("list")
@json_option
@address_options
def list_models(as_json: bool, url: str | None, api_key: str | None) -> None:
    """List the models that the running server offers, the others on this machine, and why any cannot load."""
    daemon = find_daemon(url, api_key)
    status = daemon.get("/admin/status") if daemon else {"models": [], "unusable": {}, "config_error": None}
    cards, problems = {card["name"]: card for card in status["models"]}, status["unusable"]
    if not url and not status["config_error"]:
        catalog = Local().catalog
        problems = problems | catalog.unusable | catalog.missing
        cards |= {name: card_on_disk(model) for name, model in catalog.models.items() if name not in cards}
    if as_json:
        print_json([{key: card.get(key) for key in CARD_KEYS} for card in cards.values()])
    elif cards:
        headers = ("NAME", "KIND", "ARCHITECTURE", ">FORMAT", ">SIZE", ">CONTEXT", "STATE")
        print_table(headers, map(_listing, cards.values()))
    else:
        click.echo(no_models_yet())
    for name, card in cards.items():
        if card["error"]:
            warn(f"{name}: {card['error']}")
    for name, reason in problems.items():
        if name not in cards:
            warn(f"{name} is not offered: {reason}")


@click.command()
@json_option
@with_daemon
def ps(daemon: Daemon, as_json: bool) -> None:
    """Show the loaded models, their memory and drafters, and the requests that are running."""
    status = daemon.get("/admin/status")
    workers = _workers(status["models"])
    if as_json:
        print_json(status | {"models": workers})
        return
    if workers:
        headers = ("NAME", "STATE", ">MEMORY", ">CONTEXT", ">PID", "LEAVES", "DRAFTS KEPT")
        print_table(headers, map(_worker, workers))
    else:
        click.echo("No model is loaded.")
    for card in workers:
        if card["error"]:
            click.secho(printable(f"{card['name']}: {card['error']}"), fg="red")
        for warning in (card["info"] or {}).get("warnings", ()):
            warn(f"{card['name']}: {warning}")
    if parts := [(card["name"], *part_row(part)) for card in workers for part in card["parts"]]:
        click.echo()
        print_table(("SPLIT MODEL", *PART_HEADERS), parts)
    if status["requests"]:
        click.echo()
        headers = ("REQUEST", "MODEL", "PHASE", ">PROMPT", ">CACHED", ">REPLY", ">TIME", "WAITS FOR")
        print_table(headers, map(_request, status["requests"]))
    if status["config_error"]:
        warn(f"An older config is in force: {status['config_error']}")
    click.echo(f"\nMemory: {format_size(status['memory_used'])} of {format_size(status['memory_budget'])}")


@click.command()
@click.argument("model")
@click.option("--pin", is_flag=True, help="Keep it, even when another model needs the room.")
@click.option("--keep-alive", type=parse_duration, metavar="TIME", help="Stay this long idle: 2h, or never.")
@json_option
@with_daemon
def load(daemon: Daemon, model: str, pin: bool, keep_alive: float | None, as_json: bool) -> None:
    """Load MODEL in the running server, and wait until it is ready. It may be any model on disk."""
    seconds = -1 if keep_alive == math.inf else keep_alive
    card = load_model(daemon, served_name(model, daemon), keep_alive=seconds)
    if pin:
        card = daemon.post("/admin/pin", {"model": card["name"], "pinned": True})
    context = f", with a context of {card['context']} tokens" if card["context"] else ""
    print_result(as_json, card, f"{card['name']} is loaded{context}.")


@click.command()
@click.argument("model", required=False)
@click.option("--all", "every", is_flag=True, help="Every model that is loaded.")
@json_option
@with_daemon
def unload(daemon: Daemon, model: str | None, every: bool, as_json: bool) -> None:
    """Unload MODEL, pinned or not, once its running requests have ended."""
    if every == bool(model):
        raise click.UsageError("Give either a MODEL or --all.")
    loaded = [card["name"] for card in _workers(daemon.cards().values())]
    names = [served_name(model, daemon)] if model else loaded
    cards = []
    for name in names:
        with spinner(f"Unloading {name}"):
            cards.append(daemon.post("/admin/unload", {"model": name}))
    unloaded = "\n".join(f"{name} is unloaded." for name in names)
    print_result(as_json, cards if every else cards[0], unloaded or "No model is loaded.")


def _workers(cards: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [card for card in cards if card["state"] != "stopped" and card["name"] == card["worker"]]


def _listing(card: dict[str, Any]) -> tuple[object, ...]:
    kind = f"{card['kind']}, vision" if card["vision"] else card["kind"]
    facts = kind, card["architecture"], card["quantization"]
    return card["name"], *facts, format_size(card["size"]), card["context"], card["state"]


def _worker(card: dict[str, Any]) -> tuple[object, ...]:
    memory = format_size(card["stats"]["memory_used"]) if card["stats"] else None
    leaves = "never (pinned)" if card["pinned"] else None
    if card["expires"]:
        leaves = f"in {_duration(card['expires'] - time.time())}"
    drafts = ", ".join(
        f"{name} {accepted / drafted:.0%}" if drafted else f"{name} (none yet)"
        for name, (drafted, accepted) in (card["stats"]["drafts"] if card["stats"] else {}).items()
    )
    return card["name"], card["state"], memory, card["context"], card["pid"], leaves, drafts or None


def _request(request: dict[str, Any]) -> tuple[object, ...]:
    prompt = request["prompt_tokens"]
    if request["phase"] == "prefill":
        prompt = f"{request['computed_tokens']}/{prompt}"
    counts = prompt, request["cached_tokens"], request["completion_tokens"]
    waits = _duration(request["seconds"]), request["waiting_for"]
    return request["id"], request["model"], request["phase"], *counts, *waits


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
