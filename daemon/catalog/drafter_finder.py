"""Finds the drafters on disk that were published for a model.

A drafter's config gives only the shape of its model, and releases share shapes, so its name decides:
`Qwen3.6-27B-MTP-4bit` serves every model whose name starts with `Qwen3.6-27B`. The worker checks the rest.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ...protocol.checkpoint import read_json
from ...protocol.drafters import drafter_kind, is_dflash2, why_mismatched
from .checkpoint import Checkpoint, Unusable, read_checkpoint
from .variants import place_in_cache

# Words at the end of a name that tell how it was converted, and not what it is. `qat` is not one: such a
# model was trained further, and has drafters of its own.
_CONVERSION = re.compile(
    r"([-_](mlx|\d+-?bits?|b?fp?16|(mx|nv)?fp[48]|o?q\d\w*+|dwq|awq|optiq|ud|mixed|unquantized|gs\d+))+$",
    re.IGNORECASE,
)
_DRAFTER_NAME = re.compile(r"(.+?)[-_](mtp|assistant|dflash2?)([-_].*)?", re.IGNORECASE)


def base_name(name: str) -> str:
    """`Qwen3.6-27B` for `mlx-community/Qwen3.6-27B-4bit`."""
    return _CONVERSION.sub("", _model_name(name))


def _model_name(name: str) -> str:
    """Meta published `Llama-3.1` as `Meta-Llama-3.1` at first, and conversions kept that name."""
    return re.sub(r"(?i)^meta-(?=llama)", "", name.rpartition("/")[2])


@dataclass
class FoundDrafters:
    best: list[Checkpoint] = field(default_factory=list)  # the best of each kind
    runners_up: list[Checkpoint] = field(default_factory=list)  # tried only if the best does not load
    warnings: list[str] = field(default_factory=list)  # about drafters that are unreadable or mismatched


class DrafterFinder:
    """Looks among the folders that it is given, and beside each model."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._known = _drafters_among(folders)
        self._beside: dict[Path, dict[Path, list[str]]] = {}

    def find(self, model: Checkpoint) -> FoundDrafters:
        if (parent := model.folder.parent) not in self._beside:
            self._beside[parent] = _drafters_among(parent.glob("*"))
        words, ranked, found = _words(_name_of(model.folder)), [], FoundDrafters()
        for folder, base in (self._known | self._beside[parent]).items():
            if words[: len(base)] != base or folder.resolve() == model.folder:
                continue
            try:
                drafter, config = read_checkpoint(folder), read_json(folder / "config.json")
                if reason := why_mismatched(config, read_json(model.folder / "config.json")):
                    raise Unusable(reason)
            except (Unusable, OSError, ValueError) as error:  # such as a download that is under way
                found.warnings.append(f"the drafter in {folder} is not used: {error}")
                continue
            other_bits = drafter.quantization_bits != model.quantization_bits
            if (kind := drafter_kind(config)) != "draft_model":  # `-MTP` may also name a whole model
                rank = -len(base), not is_dflash2(config), other_bits, drafter.size, str(folder)
                ranked.append((rank, kind, drafter))
        best: dict[str | None, Checkpoint] = {}
        for _, kind, drafter in sorted(ranked, key=lambda each: each[0]):
            if best.setdefault(kind, drafter) is not drafter:
                found.runners_up.append(drafter)
        found.best = sorted(best.values(), key=lambda drafter: drafter.size)
        return found


def _drafters_among(folders: Iterable[Path]) -> dict[Path, list[str]]:
    """The folders that are named like drafters, each with the words that start its target models' names."""
    named = ((folder, _DRAFTER_NAME.fullmatch(_name_of(folder))) for folder in folders)
    return {folder: _words(base_name(found[1])) for folder, found in named if found}


def _name_of(folder: Path) -> str:
    if place := place_in_cache(folder):
        return _model_name(place[0].name.rpartition("--")[2])
    is_variant = _CONVERSION.fullmatch(f"-{folder.name}")  # such as `4bit`
    return _model_name(folder.parent.name if is_variant else folder.name)


def _words(name: str) -> list[str]:
    """Publishers write both `gemma-4` and `gemma4`."""
    return re.split(r"[-_]|(?<=[a-z])(?=\d)", name.lower())
