"""Builds the catalog from the config, the command line and the models on disk."""

import math
import os
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from ...protocol.checkpoint import UNDECLARED_CONTEXT
from ...protocol.commands import DiskCache, Load, ModelKind
from ...protocol.drafters import stamp_drafter
from ...protocol.split import Split
from ...protocol.stamps import Stamps
from ..home import Home
from .adapters import read_adapter
from .catalog import Catalog, CommandLine, ServedModel, share_workers
from .checkpoint import Checkpoint, Unusable, read_checkpoint
from .deadline import read_in_time
from .discovery import absolute, current_revision, find_models, search_folders
from .drafters import DrafterFinder, FoundDrafters
from .file import key_path, suggestion
from .names import alias_owners, check_names
from .schema import Config, ModelSettings


@dataclass(frozen=True)
class _Resolved:
    """What a name stands for, with the settings that its tables state."""

    checkpoint: Checkpoint
    stated: dict[str, Any]
    kind: ModelKind


def build_catalog(
    config: Config, home: Home, command_line: CommandLine | None = None, previous: Catalog | None = None
) -> Catalog:
    """Reads the disk, so it may block. What is wrong with one model's files is that model's fault alone."""
    command_line = command_line or CommandLine()
    check_names(config, home, command_line.models)
    return _Builder(config, home, command_line, previous or Catalog({})).build()


def reread_model(
    name: str, config: Config, home: Home, command_line: CommandLine, previous: Catalog
) -> Catalog:
    """A catalog of just this name and the others for its checkpoint. No other model's disk is touched."""
    model = previous.models.get(name)
    folder = model and model.checkpoint.folder
    names = {name, *(each.name for each in previous.models.values() if each.checkpoint.folder == folder)}
    return _Builder(config, home, command_line, previous).rebuild(names)


class _Builder:
    def __init__(self, config: Config, home: Home, command_line: CommandLine, previous: Catalog) -> None:
        self._config, self._home, self._previous = config, home, previous
        self._named, self._flags = command_line.models, command_line.settings
        self._added = command_line.added
        self._defaults = config.defaults.stated() | ({} if self._named else self._flags)
        self._found: dict[str, Path] | None = None
        self._search_is_old = False
        self._aliases = alias_owners(config)
        self._catalog = Catalog({}, config.fallback)

    def build(self) -> Catalog:
        models = self._catalog.models
        self._add_all(lambda name: True)
        if not self._named:
            self._check_model_folders()
        self._add_fallback()
        # A drafter that a model uses is no problem to report.
        used = {
            each
            for model in models.values()
            for each in (*model.load.found_drafters, model.load.draft_folder)
        }
        if used - {None}:
            for name in list(self._catalog.unusable):
                if os.path.realpath(self._on_disk().get(name, "")) in used:
                    del self._catalog.unusable[name]
        return replace(self._catalog, models=share_workers(models), on_disk=self._found)

    def rebuild(self, names: Set[str]) -> Catalog:
        self._found, self._search_is_old = self._previous.on_disk, True
        self._add_all(names.__contains__)
        if self._config.fallback in names:
            self._add_fallback()
        return self._catalog

    def _add_all(self, wanted: Callable[[str], bool]) -> None:
        named = dict.fromkeys((*self._named, *self._config.models, *self._aliases))
        for name in filter(wanted, named):
            self._add(name, partial(self._entry, name))
        for name, folder in sorted(self._discoverable().items()):
            if wanted(name) and name not in named:
                self._add_discovered(name, self._latest(folder))
        for name in filter(wanted, sorted(self._added.keys() - {*named, *self._catalog.models})):
            try:
                self._add(name, partial(_bare, read_checkpoint(current_revision(self._added[name]))))
                self._catalog.unusable.pop(name, None)
            except Unusable as error:
                if self._search_is_old:  # the next full scan forgets one that was deleted
                    self._catalog.missing[name] = str(error)

    def _add_fallback(self) -> None:
        name = self._config.fallback
        if name and name not in (*self._catalog.models, *self._catalog.missing):
            self._add(name, partial(self._follow, name, "fallback"))

    def _add(self, name: str, find: Callable[[], _Resolved]) -> None:
        catalog, table = self._catalog, self._config.models.get(name)
        if kind := (table and table.kind) or self._previous.kinds.get(name):
            catalog.kinds[name] = kind  # in case its files cannot be read
        try:
            entry = find()
            catalog.kinds[name] = entry.kind
            if entry.checkpoint.unsupported:
                raise Unusable(entry.checkpoint.unsupported)
            catalog.models[name] = self._serve(name, entry)
            catalog.missing.pop(name, None)
        except Unusable as error:
            catalog.missing[name] = str(error)

    def _discoverable(self) -> dict[str, Path]:
        if self._named:
            return {}
        if self._config.discover:
            return self._on_disk()
        return self._previous.found if self._search_is_old else find_models(self._model_folders)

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
        elif checkpoint.has_own_code and not self._defaults.get("trust_remote_code"):
            self._catalog.unusable[name] = (
                "its architecture is in Python code of its own: see trust_remote_code"
            )
        else:
            self._add(name, partial(_bare, checkpoint))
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

    def _entry(self, name: str) -> _Resolved:
        """The model behind a name that the owner wrote, with the settings of every name on the way."""
        name = self._aliases.get(name, name)
        table = self._config.models.get(name)
        if name in self._named and not (table and table.model):
            base = _bare(read_checkpoint(self._named_folder(name)))
        else:
            assert table
            key = key_path("models", name, "model") if table.model else key_path("models", name)
            if table.model in (None, name):
                base = _bare(self._checkpoint(self._locate(name, key), key))
            else:
                base = self._follow(table.model, key)
                # A profile with a worker of its own is not pinned by its base.
                base.stated.pop("pinned", None)
        stated = base.stated | (table.stated() if table else {})
        if name in self._named:
            stays = {} if "idle_timeout" in self._defaults else {"idle_timeout": math.inf}
            stated = stays | stated | self._flags
        return _Resolved(base.checkpoint, stated, (table and table.kind) or base.kind)

    def _named_folder(self, name: str) -> Path:
        """On the command line, a path picks one revision, and a name whichever is current."""
        folder = self._named[name]
        if Path(name).expanduser().absolute() != folder:
            folder = current_revision(folder)
        return folder if os.path.exists(folder) else self._on_disk().get(name, folder)

    def _follow(self, reference: str, key: str) -> _Resolved:
        if reference in self._config.models or reference in self._aliases or reference in self._named:
            return self._entry(reference)
        return _bare(self._checkpoint(self._locate(reference, key), key))

    def _locate(self, reference: str, key: str) -> Path:
        if reference.startswith(("/", "~", ".")):
            return self._path(reference)
        if folder := self._on_disk().get(reference):
            return self._latest(folder)
        if os.path.isdir(self._path(reference)):
            return self._path(reference)
        hint = suggestion(reference, [*self._on_disk(), *self._config.models.keys() - {reference}])
        raise Unusable(
            f"{key}: no model named {reference!r} is on this machine{hint}. Give a folder, or use `mlxd pull`"
        )

    def _serve(self, name: str, entry: _Resolved) -> ServedModel:
        settings = ModelSettings.model_construct(**(self._defaults | entry.stated))
        checkpoint, folder = entry.checkpoint, str(entry.checkpoint.folder)
        common = Load(
            folder,
            entry.kind,
            memory_budget=settings.memory_share,
            max_batch=settings.max_batch,
            wire_memory=settings.wire_memory,
            trust_remote_code=settings.trust_remote_code,
        )
        if settings.adapter and (settings.nodes or (entry.kind != "generate" and "adapter" in entry.stated)):
            raise Unusable(
                "only a model that generates text, and is not split over nodes, can take an adapter"
            )
        if entry.kind != "generate":
            if entry.stated.get("nodes"):
                raise Unusable(
                    f"{key_path('models', name, 'nodes')}: only a model that generates can be split"
                )
            load = msgspec.structs.replace(common, context=settings.context)
            return ServedModel(
                name,
                checkpoint,
                settings,
                load,
                checkpoint.memory,
                versions=(checkpoint.version,),
                watched=checkpoint.watched,
            )

        def key(setting: str) -> str:
            if setting in self._flags:
                return "--" + setting.replace("_", "-")
            return key_path("models", name, setting) if setting in entry.stated else f"defaults.{setting}"

        draft = mtp = template = adapter = None
        watched, head = checkpoint.watched, Stamps()
        if settings.adapter:
            adapter, stamps = read_adapter(self._path(settings.adapter), key("adapter"))
            watched += stamps
        if settings.draft_model:
            reference = settings.draft_model
            if os.path.isabs(reference) and not os.path.exists(reference):
                reference = str(current_revision(Path(reference)))  # any revision of a drafter will do
            draft = self._follow(reference, key("draft_model")).checkpoint
        if settings.mtp_path:
            if not os.path.exists(mtp := self._path(settings.mtp_path)):
                raise Unusable(f"{key('mtp_path')}: {mtp} does not exist")
            head = stamp_drafter(mtp)
        if settings.chat_template:
            watched += Stamps.of([self._path(settings.chat_template)])
            try:
                template = self._path(settings.chat_template).read_text(encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise Unusable(f"{key('chat_template')}: expected a UTF-8 file: {error}") from None
        found = self._finder.find(checkpoint) if settings.find_drafters and not draft else FoundDrafters()
        drafters = [draft] if draft else found.best + found.runners_up
        # A request lowers its own context, so only a name that raises it needs a worker of its own.
        raises_context = not checkpoint.context and (settings.context or 0) > UNDECLARED_CONTEXT
        on_disk = settings.disk_cache and settings.prefix_cache
        load = msgspec.structs.replace(
            common,
            context=settings.context if raises_context else None,
            draft_folder=str(draft.folder) if draft else None,
            mtp_path=str(mtp) if mtp else None,
            found_drafters=tuple(str(drafter.folder) for drafter in found.best + found.runners_up),
            prefix_cache=settings.prefix_cache,
            disk_cache=DiskCache(str(self._home.cache), self._config.disk_cache_size) if on_disk else None,
            kv_bits=settings.kv_bits,
            chat_template=template,
            split=Split(tuple(settings.nodes), settings.split, settings.rdma) if settings.nodes else None,
        )
        networks = [checkpoint, draft] if draft else [checkpoint]
        # A head's config may describe its model's cache, and its own is small.
        token_bytes = sum(each.token_bytes for each in networks if not each.unsupported)
        return ServedModel(
            name,
            checkpoint,
            settings,
            load,
            sum(each.memory for each in networks),
            token_bytes * (settings.kv_bits or 16) // 16,
            self._shared_names(name) if load.split else (),
            sum(each.memory for each in found.best) + checkpoint.head_bytes,
            adapter=adapter,
            warnings=tuple(found.warnings),
            versions=(checkpoint.version, head.version, *(each.version for each in drafters)),
            watched=sum((each.watched for each in drafters), watched + head),
        )

    def _shared_names(self, name: str) -> tuple[str, ...]:
        """The name, and those that it stands for. A path means nothing on another Mac, and is never sent."""
        table = self._config.models.get(name)
        base = self._aliases.get(name) or (table and table.model)
        is_name = table or name in self._aliases or name in self._on_disk()
        own = (name,) if is_name and not name.startswith(("/", "~", ".")) else ()
        return own + (self._shared_names(base) if base and base != name else ())

    @cached_property
    def _finder(self) -> DrafterFinder:
        return DrafterFinder(self._on_disk().values())

    @property
    def _model_folders(self) -> list[Path]:
        return [self._path(folder) for folder in self._config.model_folders]

    def _latest(self, folder: Path) -> Path:
        """Another revision may have been pulled since an old search found the folder."""
        return current_revision(folder) if self._search_is_old else folder

    def _on_disk(self) -> dict[str, Path]:
        if self._found is None:
            self._found = find_models(search_folders(self._config, self._home))
        return self._found

    def _path(self, path: str) -> Path:
        return absolute(path, self._home)

    def _checkpoint(self, folder: Path, key: str) -> Checkpoint:
        try:
            return read_checkpoint(folder)
        except Unusable as error:
            raise Unusable(f"{key}: {error}") from None


def _why_unreadable(model_folder: Path) -> str | None:
    try:
        read_in_time(os.listdir, model_folder)
    except OSError as error:
        return f"model_folders: {model_folder} cannot be read: {error.strerror}"
    return None


def _bare(checkpoint: Checkpoint) -> _Resolved:
    return _Resolved(checkpoint, {}, checkpoint.kind)
