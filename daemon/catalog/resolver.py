"""Follows a name through aliases, profiles and the models on disk to a checkpoint and its settings."""

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...protocol.commands import ModelKind
from ..config.file import key_path, suggestion
from ..config.names import alias_owners
from ..config.schema import Config
from ..home import Home
from .catalog import Catalog, CommandLine
from .checkpoint import Checkpoint, Unusable, read_checkpoint
from .discovery import absolute, current_revision, find_models, search_folders
from .drafters import DrafterFinder


@dataclass(frozen=True)
class Resolved:
    """What a name stands for, with the settings that its tables state."""

    checkpoint: Checkpoint
    stated: dict[str, Any]
    kind: ModelKind


def as_found(checkpoint: Checkpoint) -> Resolved:
    return Resolved(checkpoint, {}, checkpoint.kind)


class Resolver:
    def __init__(
        self, config: Config, home: Home, command_line: CommandLine, earlier: Catalog | None = None
    ) -> None:
        """With an `earlier` catalog, its search of the disks is used in place of a new one."""
        self.config, self.home = config, home
        self._named, self.flags = command_line.models, command_line.settings
        self.defaults = config.defaults.stated() | ({} if self._named else self.flags)
        self._aliases = alias_owners(config)
        self.search_is_old = earlier is not None
        self.search = earlier.on_disk if earlier else None  # made when it is first needed

    def entry(self, name: str) -> Resolved:
        """The model behind a name that the owner wrote, with the settings of every name on the way."""
        name = self._aliases.get(name, name)
        table = self.config.models.get(name)
        if name in self._named and not (table and table.model):
            base = as_found(read_checkpoint(self._named_folder(name)))
        else:
            assert table
            key = key_path("models", name, "model") if table.model else key_path("models", name)
            if table.model in (None, name):
                base = as_found(read_checkpoint(self._locate(name, key), key))
            else:
                base = self.follow(table.model, key)
                # A profile with a worker of its own is not pinned by its base.
                base.stated.pop("pinned", None)
        stated = base.stated | (table.stated() if table else {})
        if name in self._named:
            stays = {} if "idle_timeout" in self.defaults else {"idle_timeout": math.inf}
            stated = stays | stated | self.flags
        return Resolved(base.checkpoint, stated, (table and table.kind) or base.kind)

    def _named_folder(self, name: str) -> Path:
        """On the command line, a path picks one revision, and a name whichever is current."""
        folder = self._named[name]
        if Path(name).expanduser().absolute() != folder:
            folder = current_revision(folder)
        return folder if os.path.exists(folder) else self.on_disk().get(name, folder)

    def follow(self, reference: str, key: str) -> Resolved:
        if reference in self.config.models or reference in self._aliases or reference in self._named:
            return self.entry(reference)
        return as_found(read_checkpoint(self._locate(reference, key), key))

    def _locate(self, reference: str, key: str) -> Path:
        if reference.startswith(("/", "~", ".")):
            return self.path(reference)
        if folder := self.on_disk().get(reference):
            return self.latest(folder)
        if os.path.isdir(self.path(reference)):
            return self.path(reference)
        hint = suggestion(reference, [*self.on_disk(), *self.config.models.keys() - {reference}])
        raise Unusable(
            f"{key}: no model named {reference!r} is on this machine{hint}. Give a folder, or use `mlxd pull`"
        )

    def shared_names(self, name: str) -> tuple[str, ...]:
        """The name, and those that it stands for. A path means nothing on another Mac, and is never sent."""
        table = self.config.models.get(name)
        base = self._aliases.get(name) or (table and table.model)
        is_name = table or name in self._aliases or name in self.on_disk()
        own = (name,) if is_name and not name.startswith(("/", "~", ".")) else ()
        return own + (self.shared_names(base) if base and base != name else ())

    @cached_property
    def finder(self) -> DrafterFinder:
        return DrafterFinder(self.on_disk().values())

    def latest(self, folder: Path) -> Path:
        """Another revision may have been pulled since an old search found the folder."""
        return current_revision(folder) if self.search_is_old else folder

    def on_disk(self) -> dict[str, Path]:
        if self.search is None:
            self.search = find_models(search_folders(self.config, self.home))
        return self.search

    def path(self, path: str) -> Path:
        return absolute(path, self.home)
