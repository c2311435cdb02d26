"""Builds the catalog from the config, the command line and the models on disk."""

import os
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..config.names import alias_owners, check_names
from ..config.schema import Config
from ..home import Home
from .catalog import Catalog, CommandLine, share_workers
from .checkpoint import Unusable, read_checkpoint
from .deadline import read_in_time
from .discovery import current_revision, find_models
from .resolver import Resolved, Resolver, as_found
from .serving import served_model


def build_catalog(
    config: Config, home: Home, command_line: CommandLine | None = None, previous: Catalog | None = None
) -> Catalog:
    """Reads the disk, so it may block. What is wrong with one model's files is that model's fault alone."""
    command_line = command_line or CommandLine()
    check_names(config, home, command_line.models)
    return _Builder(Resolver(config, home, command_line), command_line, previous or Catalog({})).build()


def reread_model(
    name: str, config: Config, home: Home, command_line: CommandLine, previous: Catalog
) -> Catalog:
    """A catalog of just this name and the others for its checkpoint. No other model's disk is touched."""
    model = previous.models.get(name)
    folder = model and model.checkpoint.folder
    names = {name, *(each.name for each in previous.models.values() if each.checkpoint.folder == folder)}
    return _Builder(Resolver(config, home, command_line, previous), command_line, previous).rebuild(names)


class _Builder:
    def __init__(self, resolver: Resolver, command_line: CommandLine, previous: Catalog) -> None:
        self._resolver, self._config, self._previous = resolver, resolver.config, previous
        self._named, self._added = command_line.models, command_line.added
        self._model_folders = [resolver.path(folder) for folder in self._config.model_folders]
        self._catalog = Catalog({}, self._config.fallback)

    def build(self) -> Catalog:
        models = self._catalog.models
        self._add_all(lambda name: True)
        if not self._named:
            self._check_model_folders()
        self._add_fallback()
        # A drafter cannot be served by itself, but one that a model uses is not reported as unusable.
        used = {
            each
            for model in models.values()
            for each in (*model.load.found_drafters, model.load.draft_folder)
        }
        if used - {None}:
            for name in list(self._catalog.unusable):
                if os.path.realpath(self._resolver.on_disk().get(name, "")) in used:
                    del self._catalog.unusable[name]
        return replace(self._catalog, models=share_workers(models), on_disk=self._resolver.search)

    def rebuild(self, names: Set[str]) -> Catalog:
        self._add_all(names.__contains__)
        if self._config.fallback in names:
            self._add_fallback()
        return self._catalog

    def _add_all(self, wanted: Callable[[str], bool]) -> None:
        named = dict.fromkeys((*self._named, *self._config.models, *alias_owners(self._config)))
        for name in filter(wanted, named):
            self._add(name, partial(self._resolver.entry, name))
        for name, folder in sorted(self._discoverable().items()):
            if wanted(name) and name not in named:
                self._add_discovered(name, self._resolver.latest(folder))
        for name in filter(wanted, sorted(self._added.keys() - {*named, *self._catalog.models})):
            try:
                self._add(name, partial(as_found, read_checkpoint(current_revision(self._added[name]))))
                self._catalog.unusable.pop(name, None)
            except Unusable as error:
                if self._resolver.search_is_old:  # the next full scan forgets one that was deleted
                    self._catalog.missing[name] = str(error)

    def _add_fallback(self) -> None:
        name = self._config.fallback
        if name and name not in (*self._catalog.models, *self._catalog.missing):
            self._add(name, partial(self._resolver.follow, name, "fallback"))

    def _add(self, name: str, find: Callable[[], Resolved]) -> None:
        catalog, table = self._catalog, self._config.models.get(name)
        if kind := (table and table.kind) or self._previous.kinds.get(name):
            catalog.kinds[name] = kind  # in case its files cannot be read
        try:
            entry = find()
            catalog.kinds[name] = entry.kind
            if entry.checkpoint.unsupported:
                raise Unusable(entry.checkpoint.unsupported)
            catalog.models[name] = served_model(name, entry, self._resolver)
            catalog.missing.pop(name, None)
        except Unusable as error:
            catalog.missing[name] = str(error)

    def _discoverable(self) -> dict[str, Path]:
        if self._named:
            return {}
        if self._config.discover:
            return self._resolver.on_disk()
        return self._previous.found if self._resolver.search_is_old else find_models(self._model_folders)

    def _add_discovered(self, name: str, folder: Path) -> None:
        try:
            checkpoint = read_checkpoint(folder)
        except Unusable as error:
            if name in self._previous.found:  # it was served, so its files are probably being replaced
                problems = map(_why_unreadable, filter(folder.is_relative_to, self._model_folders))
                self._expect_back(name, folder, next(filter(None, problems), str(error)))
            else:
                self._catalog.unusable[name] = str(error)
            return
        if reason := checkpoint.unsupported or checkpoint.doubt:
            self._catalog.unusable[name] = reason
        elif checkpoint.has_own_code and not self._resolver.defaults.get("trust_remote_code"):
            self._catalog.unusable[name] = (
                "its architecture is in Python code of its own: see trust_remote_code"
            )
        else:
            self._add(name, partial(as_found, checkpoint))
            self._catalog.found[name] = folder

    def _check_model_folders(self) -> None:
        """A model that was deleted is forgotten. One on a disk that was unplugged is expected back."""
        catalog = self._catalog
        for root in self._model_folders:
            if cause := _why_unreadable(root):
                catalog.folder_problems.append(cause)
                known = {*catalog.models, *catalog.missing, *catalog.unusable}
                for name, folder in self._previous.found.items():
                    if folder.is_relative_to(root) and name not in known:
                        self._expect_back(name, folder, cause)

    def _expect_back(self, name: str, folder: Path, cause: str) -> None:
        self._catalog.missing[name], self._catalog.found[name] = cause, folder
        self._catalog.kinds[name] = self._previous.kinds.get(name, "generate")


def _why_unreadable(model_folder: Path) -> str | None:
    try:
        read_in_time(os.listdir, model_folder)
    except OSError as error:
        return f"model_folders: {model_folder} cannot be read: {error.strerror}"
    return None
