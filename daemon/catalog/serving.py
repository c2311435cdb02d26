"""Turns a name's checkpoint and settings into what its worker loads, and how much memory that may take."""

import os
from pathlib import Path

import msgspec

from ...protocol.commands import DiskCache, Load
from ...protocol.drafters import stamp_drafter
from ...protocol.model_config import UNDECLARED_CONTEXT
from ...protocol.split import Split
from ...protocol.stamps import Stamps
from ..config.file import key_path
from ..config.schema import ModelSettings
from .catalog import ServedModel
from .checkpoint import Unusable, read_adapter
from .discovery import current_revision
from .drafter_finder import FoundDrafters
from .resolver import Resolved, Resolver


def served_model(name: str, entry: Resolved, resolver: Resolver) -> ServedModel:
    """Raises Unusable."""
    settings = ModelSettings.model_construct(**(resolver.defaults | entry.stated))
    checkpoint, folder = entry.checkpoint, str(entry.checkpoint.folder)
    common = Load(
        folder,
        entry.kind,
        memory_budget=settings.memory_share,
        max_batch=settings.max_batch,
        dtype=settings.dtype,
        wire_memory=settings.wire_memory,
        trust_remote_code=settings.trust_remote_code,
    )
    if settings.adapter and (settings.nodes or (entry.kind != "generate" and "adapter" in entry.stated)):
        raise Unusable("only a model that generates text, and is not split over nodes, can take an adapter")
    if entry.kind != "generate":
        if entry.stated.get("nodes"):
            raise Unusable(f"{key_path('models', name, 'nodes')}: only a model that generates can be split")
        load = msgspec.structs.replace(common, context=settings.context)
        return ServedModel(name, checkpoint, settings, load, checkpoint.memory)

    def key(setting: str) -> str:
        if setting in resolver.command_line.settings:
            return "--" + setting.replace("_", "-")
        return key_path("models", name, setting) if setting in entry.stated else f"defaults.{setting}"

    draft = mtp = template = adapter = None
    watched = head = Stamps()
    if settings.adapter:
        adapter, watched = read_adapter(resolver.path(settings.adapter), key("adapter"))
    if settings.draft_model:
        reference = settings.draft_model
        if os.path.isabs(reference) and not os.path.exists(reference):
            reference = str(current_revision(Path(reference)))  # any revision of a drafter will do
        draft = resolver.follow(reference, key("draft_model")).checkpoint
    if settings.mtp_path:
        if not os.path.exists(mtp := resolver.path(settings.mtp_path)):
            raise Unusable(f"{key('mtp_path')}: {mtp} does not exist")
        head = stamp_drafter(mtp)
    if settings.chat_template:
        watched += Stamps.of([resolver.path(settings.chat_template)])
        try:
            template = resolver.path(settings.chat_template).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise Unusable(f"{key('chat_template')}: expected a UTF-8 file: {error}") from None
    found = resolver.finder.find(checkpoint) if settings.find_drafters and not draft else FoundDrafters()
    drafters = [draft] if draft else found.best + found.runners_up
    # A request lowers its own context, so only a name that raises it needs a worker of its own.
    raises_context = not checkpoint.context and (settings.context or 0) > UNDECLARED_CONTEXT
    disk_cache = DiskCache(str(resolver.home.cache), resolver.config.disk_cache_size)
    load = msgspec.structs.replace(
        common,
        context=settings.context if raises_context else None,
        draft_folder=str(draft.folder) if draft else None,
        mtp_path=str(mtp) if mtp else None,
        found_drafters=tuple(str(drafter.folder) for drafter in found.best + found.runners_up),
        prefix_cache=settings.prefix_cache,
        disk_cache=disk_cache if settings.disk_cache and settings.prefix_cache else None,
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
        resolver.shared_names(name) if load.split else (),
        sum(each.memory for each in found.best) + checkpoint.head_bytes,
        adapter=adapter,
        warnings=tuple(found.warnings),
        drafter_versions=(head.version, *(each.version for each in drafters)),
        also_watched=sum((each.watched for each in drafters), watched + head),
    )
