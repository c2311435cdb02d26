"""This user's config and models, as a command reads them without a server."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ..catalog.budget import machine_budget
from ..catalog.builder import build_catalog
from ..catalog.catalog import Catalog, ServedModel
from ..catalog.discovery import find_models, search_folders
from ..config.file import read_config
from ..home import Home

_OF_FILES = ("folder", "architecture", "quantization", "quantization_bits", "size", "context", "vision")
CARD_KEYS = ("name", "kind", *_OF_FILES, "adapter", "state", "error")


class Local:
    """Raises ConfigError. The disks and Metal are asked once, when their answer is first needed."""

    def __init__(self) -> None:
        self.home = Home.find()
        self.config = read_config(self.home)

    @cached_property
    def catalog(self) -> Catalog:
        return build_catalog(self.config, self.home)

    @cached_property
    def folders(self) -> dict[str, Path]:
        """Of everything that looks like a model, whether or not it is offered."""
        return find_models(search_folders(self.config, self.home))

    @cached_property
    def budget(self) -> int:
        return self.config.memory_budget or machine_budget()


def card_on_disk(model: ServedModel) -> dict[str, Any]:
    """What the files tell of the card that a server would give for the model."""
    card = dict.fromkeys(CARD_KEYS) | {key: getattr(model.checkpoint, key) for key in _OF_FILES}
    adapter = model.adapter and model.adapter.folder
    return card | {"name": model.name, "kind": model.kind, "adapter": adapter, "state": "on disk"}
