"""Builds the catalog from the config, the command line and the models on disk."""

import os
from contextlib import suppress
from pathlib import Path

from ..config.file import ConfigError, check_names, spelled_as
from ..config.schema import Config
from ..home import Home
from .catalog import Catalog, CommandLine, Entry, Refusal, ServedModel
from .checkpoint import Checkpoint, Unusable
from .deadline import read_in_time
from .discovery import current_revision, find_models
from .resolver import Resolver, read_model
from .serving import served_model


def build_catalog(
    config: Config, home: Home, command_line: CommandLine | None = None, previous: Catalog | None = None
) -> Catalog:
    """Reads the disk, so it may block. What is wrong with one model's files is that model's fault alone."""
    resolver, previous = Resolver(config, home, command_line or CommandLine()), previous or Catalog({})
    check_names(config, home, resolver.command_line.models)
    found, problems = _find_unwritten(resolver, previous)
    names = dict.fromkeys(filter(None, (*resolver.written, *found, config.fallback)))
    entries = {name: _entry(name, found.get(name), resolver, previous) for name in names}
    # A drafter cannot be served by itself, but one that a model uses is not reported as unusable.
    loads = [each.load for each in entries.values() if isinstance(each, ServedModel)]
    drafters = {folder for load in loads for folder in (*load.found_drafters, load.draft_folder)}
    for name in Catalog(entries).unusable:
        if os.path.realpath(found[name]) in drafters:
            del entries[name]
    return Catalog({}, config.fallback, found, problems, resolver.search).updated(entries)


def reread_model(
    name: str, config: Config, home: Home, command_line: CommandLine, previous: Catalog
) -> dict[str, Entry]:
    """New entries for this name and the others for its checkpoint. No other model's disk is touched."""
    resolver, model = Resolver(config, home, command_line, previous.on_disk), previous.models.get(name)
    folder = model and model.checkpoint.folder
    names = {name, *(each.name for each in previous.models.values() if each.checkpoint.folder == folder)}
    # The config may have gained or lost a name since the last full scan.
    unwritten = (names & previous.found.keys()) - resolver.written.keys()
    found = {each: current_revision(previous.found[each]) for each in unwritten}
    names &= {*resolver.written, *found, config.fallback}
    return {each: _entry(each, found.get(each), resolver, previous) for each in names}


def check_edit(name: str, before: Catalog, after: Catalog) -> None:
    """Refuses an edit of the table `name` that would stop it, or any name that is served, from working."""
    if broken := min(after.missing.keys() & {name, *before.models}, default=None):
        raise ConfigError(f"nothing was written, as {broken} would not work: {after.missing[broken]}")


def _find_unwritten(resolver: Resolver, previous: Catalog) -> tuple[dict[str, Path], list[str]]:
    """The folders of the models that were discovered or added, and what is wrong with `model_folders`."""
    found, problems = {}, []
    if not resolver.command_line.models:
        roots = resolver.model_folders
        found = dict(resolver.on_disk() if resolver.config.discover else find_models(roots))
        problems = list(filter(None, map(resolver.why_out_of_reach, roots)))
        # A model that was deleted is forgotten. One on a disk that was unplugged is expected back.
        for name in previous.found.keys() & previous.kinds.keys() - found.keys():
            if resolver.why_out_of_reach(previous.found[name]):
                found[name] = previous.found[name]
    added = {name: current_revision(folder) for name, folder in resolver.command_line.added.items()}
    folders = sorted(found.items()) + [each for each in sorted(added.items()) if not _is_deleted(each[1])]
    written = resolver.written
    return {name: folder for name, folder in folders if spelled_as(name, written) not in written}, problems


def _is_deleted(folder: Path) -> bool:
    with suppress(TimeoutError):
        return not read_in_time(os.path.lexists, folder)
    return False


def _entry(name: str, folder: Path | None, resolver: Resolver, previous: Catalog) -> Entry:
    """`folder` is where the model was found. With none, the config or the command line says what it is."""
    is_wanted = not folder or name in (*resolver.command_line.added, resolver.config.fallback)
    # One that was served is expected back, as its files are probably being replaced.
    is_expected = is_wanted or (name in previous.found and name in previous.kinds)
    try:
        if folder and (cause := resolver.why_out_of_reach(folder)):
            raise Unusable(cause)
        resolved = read_model(folder) if folder else resolver.follow(name, "fallback")
    except Unusable as error:
        table = resolver.config.models.get(name)
        kind = (table and table.kind) or previous.kinds.get(name, "generate")
        return Refusal(str(error), is_expected, kind)
    if cause := resolved.checkpoint.unsupported or (not is_wanted and _doubt(resolved.checkpoint, resolver)):
        return Refusal(cause, is_expected, resolved.kind)
    try:
        return served_model(name, resolved, resolver)
    except Unusable as error:
        return Refusal(str(error), is_expected=True, kind=resolved.kind)


def _doubt(checkpoint: Checkpoint, resolver: Resolver) -> str | None:
    """Why a model is not offered unless the owner names it."""
    if checkpoint.has_own_code and not resolver.defaults.get("trust_remote_code"):
        return checkpoint.doubt or "its architecture is in Python code of its own: see trust_remote_code"
    return checkpoint.doubt
