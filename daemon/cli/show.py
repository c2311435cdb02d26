"""`mlxd show`."""

from dataclasses import replace
from typing import Any

import click
import msgspec

from ...protocol.cache_folder import read_warnings
from ...protocol.errors import RequestError
from ..catalog.builder import build_catalog
from ..catalog.catalog import CommandLine
from ..catalog.formats import describe_models
from ..config.file import read_config
from ..config.units import format_size
from ..home import Home
from ..library.facts import guess_context, guess_drafters
from ..library.fit import memory_budget, why_too_large
from .client import address_options, find_daemon
from .display import describe_format, json_option, print_json, printable
from .locate import find_on_disk, served_name

_ON_REQUEST = ("forced", "prediction")  # drafters that every model has, for schemas and predictions
_OF_WEIGHTS = ("size", "architecture", "quantization", "quantization_bits")
_KINDS = {"generate": "text", "embed": "embeddings", "rerank": "reranking", "transcribe": "transcription"}


@click.command()
@click.argument("model")
@json_option
@address_options
def show(model: str, as_json: bool, url: str | None, api_key: str | None) -> None:
    """Describe MODEL: its size, its context on this machine, its format, abilities and drafters.

    It loads nothing. Until a server has loaded the model, the context is an estimate, and the speed-ups that
    it goes without are not known.
    """
    daemon = find_daemon(url, api_key)
    name = served_name(model, daemon)
    cards = daemon.get("/admin/status")["models"] if daemon else []
    card = next((card for card in cards if card["name"] == name), None)
    if card and (card["info"] or url):
        facts = _from_server(card)
    elif daemon and url:
        raise click.ClickException(f"The server at {daemon.url} does not offer {printable(name)}")
    else:
        facts = _from_disk(name)
    if as_json:
        print_json(facts)
        return
    about = "" if facts["measured"] else "about "
    context = f"{about}{facts['context']:,} tokens here" if facts["context"] else "unknown until loaded"
    if "transcription" in facts["abilities"]:
        context = "any length, in windows of 30 seconds"
    elif facts["model_context"] not in (None, facts["context"]):
        context += f", of its own {facts['model_context']:,}"
    lines = {
        "Name": facts["name"],
        "Folder": facts["folder"],
        **({"Adapter": facts["adapter"]} if facts["adapter"] else {}),
        "Size": format_size(facts["size"]),
        "Format": f"{facts['architecture']}, safetensors, {facts['quantization'] or 'not quantized'}",
        "Context": f"none: {facts['too_large']}" if facts["too_large"] else context,
        "Abilities": ", ".join(facts["abilities"]),
        "Drafters": ", ".join(facts["drafters"]) or "none",
    }
    for title, value in lines.items():
        click.echo(f"{title:11}{printable(value)}")
    template = describe_format(facts["chat_format"]) if facts["chat_format"] else []
    for title, phrases in {"Template": template, "Warnings": facts["warnings"]}.items():
        for line, phrase in enumerate(phrases):
            click.echo(f"{'' if line else title:11}{printable(phrase)}")


def _abilities(kind: str, vision: bool, info: dict[str, Any]) -> dict[str, Any]:
    found = [name for name in ("tools", "thinking", "infill") if info.get(name)]
    return {"abilities": [_KINDS[kind], *["images"] * vision, *found], "chat_format": info.get("format", {})}


def _from_server(card: dict[str, Any]) -> dict[str, Any]:
    info = card["info"] or {}
    return {key: card[key] for key in ("name", "folder", *_OF_WEIGHTS, "context")} | {
        "adapter": card.get("adapter"),
        "model_context": None,
        "too_large": None,
        **_abilities(card["kind"], card["vision"], info),
        "drafters": [name for name in info.get("drafters", ()) if name not in _ON_REQUEST],
        "warnings": info.get("warnings", []),
        "measured": bool(info),
    }


def _from_disk(name: str) -> dict[str, Any]:
    home = Home.find()
    config, folder = read_config(home), find_on_disk(name)
    catalog = build_catalog(config, home, CommandLine(added={name: folder} if folder else {}))
    try:
        model = replace(catalog, fallback=None).find(name)
    except RequestError as error:
        raise click.ClickException(printable(error.message.partition(". This server")[0])) from None
    checkpoint, budget = model.checkpoint, model.settings.memory_share or memory_budget(config)
    too_large = None if model.load.split else why_too_large(model.weight_bytes, budget)
    generates = model.load.kind == "generate"
    info = msgspec.structs.asdict(describe_models([model.load])[0]) if generates else {}
    return {
        "name": name,
        "folder": str(checkpoint.folder),
        "adapter": model.adapter.folder if model.adapter else None,
        **{key: getattr(checkpoint, key) for key in _OF_WEIGHTS},
        "context": None if too_large or model.load.split else guess_context(model, budget),
        "model_context": checkpoint.context,
        "too_large": too_large,
        **_abilities(model.load.kind, checkpoint.vision, info),
        "drafters": guess_drafters(model.load) if generates else [],
        "warnings": [*read_warnings(home.checks, checkpoint.folder), *model.warnings],
        "measured": False,
    }
