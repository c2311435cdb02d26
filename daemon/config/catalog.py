"""The names that the server offers. A request's `model` is looked up here and is never used as a path."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ...protocol.commands import DiskCache, Load, ModelKind
from ...protocol.errors import Fault, RequestError
from ..home import Home
from .checkpoint import Checkpoint, Unusable, read_checkpoint
from .discovery import absolute, find_models, search_folders
from .file import ConfigError, key_path, suggestion
from .schema import Config, ModelSettings

_NAMES_IN_AN_ERROR = 20


@dataclass(frozen=True)
class CommandLine:
    models: dict[str, Path] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # for those models; with none, for all


@dataclass(frozen=True)
class Offer:
    name: str
    checkpoint: Checkpoint
    settings: ModelSettings
    load: Load  # equal for the names that share a worker
    weight_bytes: int  # an estimate, drafters included
    token_bytes: int = 0  # of KV cache, likewise


@dataclass(frozen=True)
class Catalog:
    offers: dict[str, Offer]
    fallback: str | None = None

    def find(self, name: str | None) -> Offer:
        """With no name, the fallback or the only model."""
        if offer := self.offers.get(name or "") or self.offers.get(self.fallback or ""):
            return offer
        names = list(self.offers)
        if not name and len({offer.load for offer in self.offers.values()}) == 1:
            return self.offers[names[0]]
        listed = ", ".join(names[:_NAMES_IN_AN_ERROR]) + ", ..." * (len(names) > _NAMES_IN_AN_ERROR)
        offered = f"This server offers: {listed}" if names else "This server has no models: see `mlxd pull`"
        if not name:
            raise RequestError(f"`model` is required. {offered}")
        raise RequestError(f"model {name[:200]!r} not found. {offered}", Fault.UNKNOWN_MODEL)


@dataclass(frozen=True)
class _Entry:
    checkpoint: Checkpoint
    stated: dict[str, Any]
    kind: ModelKind


def build_catalog(config: Config, home: Home, command_line: CommandLine | None = None) -> Catalog:
    """Reads the disk, so it may block."""
    return _Builder(config, home, command_line or CommandLine()).build()


class _Builder:
    def __init__(self, config: Config, home: Home, command_line: CommandLine) -> None:
        self._config, self._home = config, home
        self._named, self._flags = command_line.models, command_line.settings
        self._defaults = config.defaults.stated() | ({} if self._named else self._flags)
        self._found: dict[str, Path] | None = None
        self._aliases: dict[str, str] = {}
        for name, table in config.models.items():
            for alias in table.aliases:
                if alias in config.models or alias in self._aliases or alias in self._named:
                    raise self._mistake(key_path("models", name, "aliases"), f"{alias!r} is already a name")
                self._aliases[alias] = name

    def build(self) -> Catalog:
        config = self._config
        entries = {name: self._entry(name, ()) for name in (*self._named, *config.models, *self._aliases)}
        if not self._named:
            own = config.model_folders
            folders = self._on_disk() if config.discover else find_models([self._path(f) for f in own])
            for name in sorted(folders.keys() - entries.keys()):
                with suppress(Unusable):
                    if (checkpoint := read_checkpoint(folders[name])).recognised:
                        entries[name] = _Entry(checkpoint, {}, checkpoint.kind)
        if config.fallback and config.fallback not in entries:
            entries[config.fallback] = self._follow(config.fallback, "fallback", ())
        offers = [self._offer(name, entry) for name, entry in entries.items()]
        # A name that turns speculation off does so request by request, and so can share a worker.
        speculating = {offer.load for offer in offers if offer.settings.speculation}
        for index, offer in enumerate(offers):
            if offer.load not in speculating:
                offers[index] = replace(offer, load=msgspec.structs.replace(offer.load, speculation=False))
        return Catalog({offer.name: offer for offer in offers}, config.fallback)

    def _entry(self, name: str, trail: tuple[str, ...]) -> _Entry:
        """The model behind a name that the owner wrote, with the settings of every name on the way."""
        name = self._aliases.get(name, name)
        table = self._config.models.get(name)
        if name in self._named and not (table and table.model):
            base = _bare(self._checkpoint(self._named[name], None))
        else:
            assert table
            key = key_path("models", name, "model") if table.model else key_path("models", name)
            if name in trail:
                raise self._mistake(key, f"the names form a loop: {' -> '.join((*trail, name))}")
            if table.model in (None, name):
                base = _bare(self._checkpoint(self._locate(name, key), key))
            else:
                base = self._follow(table.model, key, (*trail, name))
                # A profile with a worker of its own is not pinned by its base.
                base.stated.pop("pinned", None)
        stated = base.stated | (table.stated() if table else {})
        if name in self._named:
            stays = {} if "idle_timeout" in self._defaults else {"idle_timeout": math.inf}
            stated = stays | stated | self._flags
        return _Entry(base.checkpoint, stated, (table and table.kind) or base.kind)

    def _follow(self, reference: str, key: str, trail: tuple[str, ...]) -> _Entry:
        if reference in self._config.models or reference in self._aliases or reference in self._named:
            return self._entry(reference, trail)
        return _bare(self._checkpoint(self._locate(reference, key), key))

    def _locate(self, reference: str, key: str) -> Path:
        if reference.startswith(("/", "~", ".")):
            return self._path(reference)
        if folder := self._on_disk().get(reference):
            return folder
        if os.path.isdir(self._path(reference)):
            return self._path(reference)
        hint = suggestion(reference, [*self._on_disk(), *self._config.models.keys() - {reference}])
        raise self._mistake(
            key, f"no model named {reference!r} is on this machine{hint}. Give a folder, or use `mlxd pull`"
        )

    def _offer(self, name: str, entry: _Entry) -> Offer:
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
        if entry.kind != "generate":
            load = msgspec.structs.replace(common, context=settings.context)
            return Offer(name, checkpoint, settings, load, checkpoint.memory)

        def key(setting: str) -> str:
            if setting in self._flags:
                return "--" + setting.replace("_", "-")
            return key_path("models", name, setting) if setting in entry.stated else f"defaults.{setting}"

        draft = mtp = template = None
        if settings.draft_model:
            draft = self._follow(settings.draft_model, key("draft_model"), ()).checkpoint
        if settings.mtp_path and not os.path.exists(mtp := self._path(settings.mtp_path)):
            raise self._mistake(key("mtp_path"), f"{mtp} does not exist")
        if settings.chat_template:
            try:
                template = self._path(settings.chat_template).read_text(encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise self._mistake(key("chat_template"), f"expected a UTF-8 file: {error}") from None
        on_disk = settings.disk_cache and settings.prefix_cache
        load = msgspec.structs.replace(
            common,
            draft_folder=str(draft.folder) if draft else None,
            mtp_path=str(mtp) if mtp else None,
            prefix_cache=settings.prefix_cache,
            disk_cache=DiskCache(str(self._home.cache), self._config.disk_cache_size) if on_disk else None,
            kv_bits=settings.kv_bits,
            chat_template=template,
        )
        networks = [checkpoint, draft] if draft else [checkpoint]
        token_bytes = sum(network.token_bytes for network in networks) * (settings.kv_bits or 16) // 16
        return Offer(name, checkpoint, settings, load, sum(n.memory for n in networks), token_bytes)

    def _on_disk(self) -> dict[str, Path]:
        if self._found is None:
            self._found = find_models(search_folders(self._config, self._home))
        return self._found

    def _path(self, path: str) -> Path:
        return absolute(path, self._home)

    def _checkpoint(self, folder: Path, key: str | None) -> Checkpoint:
        try:
            return read_checkpoint(folder)
        except Unusable as error:
            raise (self._mistake(key, str(error)) if key else ConfigError(str(error))) from None

    def _mistake(self, key: str, cause: str) -> ConfigError:
        return ConfigError(
            f"{key}: {cause}" if key.startswith("--") else f"{self._home.config}: {key}: {cause}"
        )


def _bare(checkpoint: Checkpoint) -> _Entry:
    return _Entry(checkpoint, {}, checkpoint.kind)
