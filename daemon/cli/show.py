"""`mlxd show`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import msgspec

from ...protocol.cache_folder import read_warnings
from ...protocol.checkpoint import read_json
from ...protocol.commands import Load
from ...protocol.drafters import drafter_kind, own_head_files
from ...protocol.errors import RequestError
from ..catalog.budget import guess_tokens
from ..catalog.builder import build_catalog
from ..catalog.catalog import CommandLine, ServedModel
from ..catalog.formats import describe_models
from ..config.units import format_size
from ..library.fit import why_too_large
from .client import address_options, find_daemon
from .display import describe_format, json_option, print_json, printable, say
from .local import Local, card_on_disk
from .locate import find_on_disk, served_name

_ON_REQUEST = ("forced", "prediction")  # drafters that every model has, for schemas and predictions
_OF_CARD = ("name", "folder", "adapter", "size", "architecture", "quantization", "quantization_bits")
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
    card = daemon and daemon.cards().get(name)
    if card and (card["info"] or url):
        facts = _from_card(card, card["info"] or {})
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
    sections = {
        "Name": [facts["name"]],
        "Folder": [facts["folder"]],
        "Adapter": [facts["adapter"]] if facts["adapter"] else [],
        "Size": [format_size(facts["size"])],
        "Format": [f"{facts['architecture']}, safetensors, {facts['quantization'] or 'not quantized'}"],
        "Context": [f"none: {facts['too_large']}" if facts["too_large"] else context],
        "Abilities": [", ".join(facts["abilities"])],
        "Drafters": [", ".join(facts["drafters"]) or "none"],
        "Template": describe_format(facts["chat_format"]) if facts["chat_format"] else [],
        "Warnings": facts["warnings"],
    }
    for title, lines in sections.items():
        for number, line in enumerate(lines):
            say(f"{'' if number else title:11}{line}")


def _from_card(card: dict[str, Any], info: dict[str, Any]) -> dict[str, Any]:
    abilities = [name for name in ("tools", "thinking", "infill") if info.get(name)]
    return {key: card.get(key) for key in _OF_CARD} | {
        "context": card["context"],
        "model_context": None,
        "too_large": None,
        "abilities": [_KINDS[card["kind"]], *["images"] * card["vision"], *abilities],
        "chat_format": info.get("format", {}),
        "drafters": [name for name in info.get("drafters", ()) if name not in _ON_REQUEST],
        "warnings": info.get("warnings", []),
        "measured": bool(card.get("info")),
    }


def _from_disk(name: str) -> dict[str, Any]:
    """Estimates stand in for what a worker would measure."""
    local, folder = Local(), find_on_disk(name)
    catalog = build_catalog(local.config, local.home, CommandLine(added={name: folder} if folder else {}))
    try:
        model = replace(catalog, fallback=None).find(name)
    except RequestError as error:
        raise click.ClickException(printable(error.message.partition(". This server")[0])) from None
    budget, generates = model.settings.memory_share or local.budget, model.kind == "generate"
    too_large = None if model.load.split else why_too_large(model.weight_bytes, budget)
    info = msgspec.structs.asdict(describe_models([model.load])[0]) if generates else {}
    return _from_card(card_on_disk(model), info) | {
        "context": None if too_large or model.load.split else _guess_context(model, budget),
        "model_context": model.checkpoint.context,
        "too_large": too_large,
        "drafters": guess_drafters(model.load) if generates and model.load.speculation else [],
        "warnings": [*read_warnings(local.home.checks, model.checkpoint.folder), *model.warnings],
    }


def _guess_context(model: ServedModel, budget: int) -> int | None:
    fitting = model.token_bytes and guess_tokens(budget - model.weight_bytes, model.token_bytes)
    return min(filter(None, (model.checkpoint.context, model.settings.context, fitting)), default=None)


def guess_drafters(load: Load) -> list[str]:
    """The drafters that a worker would use, under the names that it would report."""
    folders = [load.draft_folder] if load.draft_folder else load.found_drafters
    kinds = [drafter_kind(read_json(Path(folder, "config.json"))) for folder in folders]
    has_head = not load.draft_folder and bool(load.mtp_path or own_head_files(Path(load.folder)))
    return list(dict.fromkeys(["ngram", *["mtp"] * has_head, *filter(None, kinds)]))
