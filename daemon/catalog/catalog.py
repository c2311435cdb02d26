"""The names that the server offers. A request's `model` is looked up here and is never used as a path."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from ...protocol.adapter import Adapter
from ...protocol.commands import Load, ModelKind
from ...protocol.errors import Fault, RequestError
from ...protocol.stamps import Stamps
from ..config.file import spelled_as, suggestion
from ..config.schema import ModelSettings
from .checkpoint import Checkpoint

_NAMES_IN_AN_ERROR = 20

WorkerKey = tuple[Load, tuple[str, ...]]


@dataclass(frozen=True)
class CommandLine:
    models: dict[str, Path] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # for those models; with none, for all
    added: dict[str, Path] = field(default_factory=dict)  # by the owner's later `load`, `run` or pull


@dataclass(frozen=True)
class ServedModel:
    name: str
    checkpoint: Checkpoint
    settings: ModelSettings
    load: Load
    weight_bytes: int  # an estimate, which includes adapters and a drafter that the owner named
    token_bytes: int = 0  # an estimate of the KV cache per token
    shared_names: tuple[str, ...] = ()  # of a split model: those by which a node may know it
    optional_bytes: int = 0  # of drafters that were found, which it can run without
    adapter: Adapter | None = None
    warnings: tuple[str, ...] = ()  # of drafters that bear its name and cannot be read
    drafter_versions: tuple[str, ...] = ()
    also_watched: Stamps = field(default=Stamps(), compare=False)  # its adapter, drafters and template

    @property
    def kind(self) -> ModelKind:
        return self.load.kind

    @property
    def key(self) -> WorkerKey:
        """Equal for the names that share a worker. Changed files in the same folder get a new one."""
        return self.load, (self.checkpoint.version, *self.drafter_versions)


@dataclass(frozen=True)
class Refusal:
    """Why a name that is known is not served."""

    cause: str
    is_expected: bool  # it should be served, so a request gets a 503. One that was only found gets a 404
    kind: ModelKind = "generate"


Entry = ServedModel | Refusal


@dataclass(frozen=True)
class Catalog:
    entries: dict[str, Entry]
    fallback: str | None = None
    found: dict[str, Path] = field(default_factory=dict)  # the folders of names that the owner did not write
    folder_problems: list[str] = field(default_factory=list)  # of `model_folders`
    on_disk: dict[str, Path] | None = field(default=None, compare=False)  # the last search, if there was one

    @cached_property
    def models(self) -> dict[str, ServedModel]:
        return {name: each for name, each in self.entries.items() if isinstance(each, ServedModel)}

    @cached_property
    def missing(self) -> dict[str, str]:
        return self._causes(is_expected=True)

    @cached_property
    def unusable(self) -> dict[str, str]:
        return self._causes(is_expected=False)

    @cached_property
    def kinds(self) -> dict[str, ModelKind]:
        """Of the names that are served, or should be."""
        return {name: each.kind for name, each in self.entries.items() if name not in self.unusable}

    def _causes(self, is_expected: bool) -> dict[str, str]:
        refusals = ((name, each) for name, each in self.entries.items() if isinstance(each, Refusal))
        return {name: each.cause for name, each in refusals if each.is_expected == is_expected}

    def has_files(self, model: ServedModel) -> bool:
        files = model.checkpoint, model.adapter
        return any((each.checkpoint, each.adapter) == files for each in self.models.values())

    def updated(self, entries: dict[str, Entry]) -> "Catalog":
        merged = replace(self, entries=self.entries | entries)
        return replace(self, entries=merged.entries | _share_workers(merged.models))

    def resolve(self, name: str | None, kind: ModelKind | None = None) -> str | None:
        """The known name that a request means. With no name, one of the route's `kind` is preferred."""
        wanted = name or self._default(kind) or ""
        bare = wanted.removesuffix(":latest")  # to Ollama's users, these are one name
        spellings = wanted, bare, f"{bare}:latest", spelled_as(bare, self.entries), self.fallback
        return next(filter(self.entries.__contains__, spellings), None)

    def find(self, name: str | None, kind: ModelKind | None = None) -> ServedModel:
        if known := self.resolve(name, kind):
            if model := self.models.get(known):
                return model
            if cause := self.missing.get(known):
                raise RequestError(f"{known} cannot be loaded: {cause}", Fault.UNAVAILABLE)
            raise RequestError(f"{known} is not offered: {self.unusable[known]}", Fault.UNKNOWN_MODEL)
        names = list(self.models)
        listed = ", ".join(names[:_NAMES_IN_AN_ERROR]) + ", ..." * (len(names) > _NAMES_IN_AN_ERROR)
        offered = f"This server offers: {listed}" if names else "This server has no models: see `mlxd pull`"
        if not name:
            raise RequestError(f"`model` is required. {offered}")
        hint = suggestion(name[:200], names)
        raise RequestError(f"model {name[:200]!r} not found{hint}. {offered}", Fault.UNKNOWN_MODEL)

    def _default(self, kind: ModelKind | None) -> str | None:
        """The fallback, or the only model. A missing one counts, so that no other takes its place unseen."""
        names = [name for name in self.kinds if self.kinds[name] == kind] or list(self.kinds)
        if self.fallback in names:
            return self.fallback
        distinct = {(each.load, each.adapter) if (each := self.models.get(name)) else name for name in names}
        return names[0] if len(distinct) == 1 else None


def _share_workers(models: dict[str, ServedModel]) -> dict[str, ServedModel]:
    """Gives one `Load` to the names that differ only in what each request can choose.

    Their worker loads all of their adapters, and its drafters if any of them speculates.
    """
    groups: dict[Load, list[ServedModel]] = defaultdict(list)
    for model in models.values():
        groups[msgspec.structs.replace(model.load, speculation=False, adapters=())].append(model)
    shared = {}
    for bare, group in groups.items():
        adapters = tuple(sorted({model.adapter for model in group if model.adapter}))
        speculation = any(model.settings.speculation for model in group)
        load = msgspec.structs.replace(bare, speculation=speculation, adapters=adapters)
        for model in group:
            added = sum(each.size for each in adapters) - sum(each.size for each in model.load.adapters)
            shared[model.name] = replace(model, load=load, weight_bytes=model.weight_bytes + added)
    return shared
