"""Estimates from a model's files, which `mlxd show` gives until a worker has loaded and measured it."""

from pathlib import Path

from ...protocol.checkpoint import read_json
from ...protocol.commands import Load
from ...protocol.drafters import drafter_kind, own_head_files
from ..catalog.budget import guess_tokens
from ..catalog.catalog import ServedModel


def guess_context(model: ServedModel, budget: int) -> int | None:
    fitting = model.token_bytes and guess_tokens(budget - model.weight_bytes, model.token_bytes)
    return min(filter(None, (model.checkpoint.context, model.settings.context, fitting)), default=None)


def guess_drafters(load: Load) -> list[str]:
    """The drafters that a worker would use, under the names that it would report."""
    if not load.speculation:
        return []
    folders = [load.draft_folder] if load.draft_folder else load.found_drafters
    kinds = [drafter_kind(read_json(Path(folder, "config.json"))) for folder in folders]
    has_head = not load.draft_folder and bool(load.mtp_path or own_head_files(Path(load.folder)))
    return list(dict.fromkeys(["ngram", *["mtp"] * has_head, *filter(None, kinds)]))
