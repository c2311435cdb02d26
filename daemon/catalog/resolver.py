"""Follows a name through aliases, profiles and the models on disk to a checkpoint and its settings."""

import math
import os
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ...protocol.commands import ModelKind
from ..config.file import key_path, spelled_as, suggestion
from ..config.schema import Config, ModelTable
from ..home import Home
from .catalog import CommandLine
from .checkpoint import Checkpoint, Unusable, read_checkpoint
from .deadline import read_in_time
from .discovery import absolute, current_revision, find_models, is_path, search_folders
from .drafter_finder import DrafterFinder

_NO_TABLE = ModelTable()


@dataclass(frozen=True)
class Resolved:
    """What a name stands for, with the settings that its tables state."""

    checkpoint: Checkpoint
    stated: dict[str, Any]
    kind: ModelKind


def read_model(folder: Path, key: str = "") -> Resolved:
    checkpoint = read_checkpoint(folder, key)
    return Resolved(checkpoint, {}, checkpoint.kind)


class Resolver:
    def __init__(
        self, config: Config, home: Home, command_line: CommandLine, search: dict[str, Path] | None = None
    ) -> None:
        """Without the result of an earlier `search` of the disks, one is made when it is first needed."""
        self.config, self.home, self.command_line, self.search = config, home, command_line, search
        self._named, self._aliases = command_line.models, config.alias_owners
        self.written = dict.fromkeys((*self._named, *config.models, *self._aliases))  # the owner's own names
        self.defaults = config.defaults.stated() | ({} if self._named else command_line.settings)
        self.model_folders = [self.path(folder) for folder in config.model_folders]
        self._why_unreadable = cache(_why_unreadable)

    def follow(self, reference: str, key: str) -> Resolved:
        """The model behind a name or a path, with the settings of every name on the way.

        `key` is the setting that holds the reference, for errors. Raises Unusable.
        """
        if (name := spelled_as(reference, self.written)) not in self.written:
            return self._read(reference, key)
        name = self._aliases.get(name, name)
        table = self.config.models.get(name, _NO_TABLE)
        key = key_path("models", name, "model") if table.model else key_path("models", name)
        if name in self._named and not table.model:
            base = read_model(self._named_folder(name))
        elif not table.model or spelled_as(table.model, self.written) == name:
            base = self._read(table.model or name, key)
        else:
            base = self.follow(table.model, key)
            base.stated.pop("pinned", None)  # a profile with a worker of its own is not pinned by its base
        stated = base.stated | table.stated()
        if name in self._named:
            stays = {} if "idle_timeout" in self.defaults else {"idle_timeout": math.inf}
            stated = stays | stated | self.command_line.settings
        return Resolved(base.checkpoint, stated, table.kind or base.kind)

    def _named_folder(self, name: str) -> Path:
        """On the command line, a path picks one revision, and a name whichever is current."""
        folder = self._named[name]
        if Path(name).expanduser().absolute() != folder:
            folder = current_revision(folder)
        return folder if os.path.exists(folder) else self.on_disk().get(name, folder)

    def _read(self, reference: str, key: str) -> Resolved:
        folder = self.path(reference)
        if not is_path(reference):
            if found := self.on_disk().get(spelled_as(reference, self.on_disk())):
                folder = current_revision(found)  # another may have been pulled since the search
            elif not os.path.isdir(folder):
                hint = suggestion(reference, [*self.on_disk(), *self.config.models.keys() - {reference}])
                cause = f"no model named {reference!r} is on this machine{hint}"
                raise Unusable(f"{key}: {cause}. Give a folder, or use `mlxd pull`")
        return read_model(folder, key)

    def shared_names(self, name: str) -> tuple[str, ...]:
        """The name, and those that it stands for. A path means nothing on another Mac, and is never sent."""
        table = self.config.models.get(name)
        base = self._aliases.get(name) or (table and table.model)
        is_name = table or name in self._aliases or spelled_as(name, self.on_disk()) in self.on_disk()
        own = (name,) if is_name and not is_path(name) else ()
        return own + (self.shared_names(base) if base and base != name else ())

    @cached_property
    def finder(self) -> DrafterFinder:
        return DrafterFinder(self.on_disk().values())

    def on_disk(self) -> dict[str, Path]:
        if self.search is None:
            self.search = find_models(search_folders(self.config, self.home))
        return self.search

    def why_out_of_reach(self, folder: Path) -> str | None:
        """For a folder in one of `model_folders` that cannot be read, as when its disk is unplugged."""
        problems = map(self._why_unreadable, filter(folder.is_relative_to, self.model_folders))
        return next(filter(None, problems), None)

    def path(self, path: str) -> Path:
        return absolute(path, self.home)


def _why_unreadable(model_folder: Path) -> str | None:
    try:
        read_in_time(os.listdir, model_folder)
    except OSError as error:
        return f"model_folders: {model_folder} cannot be read: {error.strerror}"
    return None
