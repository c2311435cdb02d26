"""A node's parts, and their shares of its memory budget, under the same policy as a server's models."""

import asyncio
import dataclasses
import socket
import time
from collections.abc import Callable

from msgspec.structs import replace

from ...protocol.commands import DiskCache, Load
from ..catalog.catalog import ServedModel
from ..catalog.live import LiveConfig
from ..config.file import spelled_as
from ..config.units import format_size
from ..pool.memory.lender import Lender
from ..pool.memory.planner import Claim
from ..pool.memory.sizes import Sizes
from ..split import SplitError, messages, rdma
from ..split.messages import POLL_SECONDS, SILENCE_SECONDS, Offer, PartState, Reply, Request, Start
from ..split.sameness import digest_files, versions
from .part import HostedPart


class Node(Lender[HostedPart]):
    def __init__(self, live: LiveConfig, address: str, on_outdated: Callable[[str], None]) -> None:
        super().__init__(live, on_outdated)
        self._address = address
        self._parts: dict[bytes, HostedPart] = {}  # by the leader's connection

    async def answer(self, connection: bytes, request: Request) -> Reply:
        part = self._parts.get(connection)
        match request:
            case messages.Handshake():
                return messages.Handshake(versions())
            case messages.Describe(names):
                return await self._offer(names)
            case Start() if not part:
                part = self._parts[connection] = self._host(request)
                self._share_memory()
                return part.report()
            case messages.Poll() if part:
                part.heard(request)
                self._share_memory()  # so that a model that has just got requests is not asked to leave
                return part.report()
            case messages.End() if part:
                state = part.report()
                part.end("its leader has unloaded it")
                await part.stopped()
                self._parts.pop(connection, None)
                return state
            case _:
                return PartState("ended", f"the node heard nothing from the leader for {SILENCE_SECONDS} s")

    def _find(self, names: list[str]) -> ServedModel:
        catalog = self._live.catalog
        names = [spelled_as(name, catalog.entries) for name in names]
        if name := next(filter(catalog.models.__contains__, names), None):
            return catalog.models[name]
        for name in names:
            if cause := catalog.missing.get(name) or catalog.unusable.get(name):
                raise SplitError(f"its {name} cannot be loaded: {cause}")
        wanted = " or ".join(map(repr, names))
        raise SplitError(
            f"it has no model named {wanted}. Use `mlxd pull` there, or name one so in its config"
        )

    async def _offer(self, names: list[str]) -> Offer:
        await self._live.rescan()
        model = self._find(names)
        files = await asyncio.to_thread(digest_files, model.checkpoint.folder)
        # An idle part gives way. So does one of the same model, whose leader has evidently lost it.
        others = [part for part in self._parts.values() if part.running and part.name != model.name]
        ceiling = self.budget - sum(self.floor(part) for part in others if part.pinned)
        free = ceiling - sum(self.floor(part) for part in others if part.standing.busy and not part.pinned)
        share = model.load.memory_budget or ceiling
        ports = await asyncio.to_thread(rdma.own_ports)
        return Offer(model.name, files, min(free, share), min(ceiling, share), ports)

    def _host(self, start: Start) -> HostedPart:
        model, part = self._find([start.name]), start.part
        peers, settings = list(part.peers), model.settings
        own = peers[part.rank]
        if self._address not in ("0.0.0.0", own.address):
            raise SplitError(f"it listens at {self._address}, and the leader knows it as {own.address}")
        try:
            with socket.socket() as probe:
                probe.bind((own.address, 0))
                peers[part.rank] = replace(own, port=probe.getsockname()[1])
        except OSError:
            raise SplitError(f"{own.address} is not its own address, and MLX needs a direct link") from None
        disk = DiskCache(str(self._live.home.cache), self._live.config.disk_cache_size)
        load = Load(
            model.load.folder,
            memory_budget=settings.memory_share,
            speculation=False,
            disk_cache=disk if start.disk_cache and settings.disk_cache else None,
            kv_bits=start.kv_bits,
            dtype=start.dtype,
            wire_memory=settings.wire_memory,
            trust_remote_code=settings.trust_remote_code,
            part=replace(part, peers=tuple(peers)),
        )
        sizes = Sizes.of_part(model, start.weight_bytes, start.token_bytes, drafts=False)
        return HostedPart(model, load, sizes, self._live, self.launcher)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self.tick(POLL_SECONDS)

    def tick(self, seconds: float) -> None:
        for connection, part in list(self._parts.items()):
            part.tick(seconds)
            if part.silent_seconds > SILENCE_SECONDS and not part.holds:
                del self._parts[connection]
        self._share_memory()

    async def close(self) -> None:
        for part in self._parts.values():
            part.end("the node is stopping")
        await asyncio.gather(*(part.stopped() for part in self._parts.values()))

    def _claim(self, part: HostedPart, in_line: bool) -> Claim[HostedPart]:
        # A stalled part gives way like an idle one, or two that stall would wait for each other for ever.
        running = part.serving and not in_line
        waited = self._line.waited(part, time.monotonic())
        return dataclasses.replace(
            super()._claim(part, in_line),
            running=running,
            evictable=part not in self._reserved and (not running or part.can_resume),
            recently_used=part.standing.busy,
            overdue=part.standing.busy and waited >= self._live.config.pause_after,
        )

    def _share_memory(self) -> None:
        now, parts = time.monotonic(), self._parts.values()
        self._reserve(part for part in parts if part.waiting or part.running)
        waiting = [part for part in parts if part.stalled or (part.waiting and self._fits(part))]
        line = self._line.update(waiting, now, self._live.config.pause_after)
        plan = self._plan_memory(parts, line)
        for part in self._grant(plan, parts, line):
            self._line.leave(part, now)
        wanted_by = {part: other.name if other else "a lower budget" for part, other in plan.evict.items()}
        for part in parts:
            part.status.wanted_by = wanted_by.get(part)  # only its leader can unload it
            if part.waiting:
                part.status.cause = self._why_waiting(part)

    def _why_waiting(self, part: HostedPart) -> str:
        need = f"its part needs {format_size(self.floor(part))} of the {format_size(self.budget)} there"
        held = [f"{other.name} {format_size(other.holds)}" for other in self._parts.values() if other.holds]
        return f"{need}, of which other models hold: {', '.join(held)}" if held else need
