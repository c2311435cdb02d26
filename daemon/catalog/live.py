"""The config in force. It follows the file and the models on disk, and outlasts a mistake in either."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from ...protocol.commands import ModelKind
from ...protocol.errors import Fault, RequestError
from ...protocol.stamps import stamp
from ..config.edit import replace_file, with_table
from ..config.file import ConfigError, check_exposure, check_names, parse_config, read_text, validate
from ..config.schema import Config, ModelSettings
from ..home import Home
from . import deadline
from .builder import build_catalog, check_edit, reread_model
from .catalog import Catalog, CommandLine, Entry
from .checkpoint import Unusable, read_checkpoint
from .discovery import find_models, search_folders

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_FRESH_SECONDS = 2  # the least time between full scans that requests start
_SCAN_PATIENCE_SECONDS = 0.5  # how long a request waits for a full scan, as a disk may be asleep
_RESCAN_PATIENCE_SECONDS = 5
_RAREST_SEARCH_SECONDS = 60
_UNLOCK_SECONDS = 5  # a file with no keys may be half saved, so it must stay unchanged for this long


class LiveConfig:
    config: Config
    catalog: Catalog

    def __init__(self, home: Home, models: dict[str, Path], flags: dict[str, Any]) -> None:
        """`flags` are keys of `Config` or `ModelSettings`, and overrule the file."""
        self.home = home
        self.listeners: list[Callable[[], None]] = []
        self.error: str | None = None  # why the file on disk is not the one in force
        own = {key: value for key, value in flags.items() if key in Config.model_fields}
        settings = {key: value for key, value in flags.items() if key not in own}
        checked = validate(Config, own, "the command line")
        self._flags = {key: getattr(checked, key) for key in own}
        self.command_line = CommandLine(
            models, validate(ModelSettings, settings, "the command line").stated()
        )
        self._scan: asyncio.Task[None] | None = None
        self._scan_due = False
        self._checks: dict[str, asyncio.Task[None]] = {}  # of one name's files, while they are under way
        self._reread_during_scan: dict[str, Entry] = {}
        self._patient_until = self._changed_at = 0.0
        self._stamp = stamp(self.home.config)
        self.text = read_text(home)  # of the config in force
        self.edit_lock = asyncio.Lock()
        self.config = self._parse(self.text)
        check_exposure(self.config)
        self.catalog = Catalog({})
        self._adopt(build_catalog(self.config, home, self.command_line))
        self._scanned = time.monotonic()
        if models and models.keys() <= self.catalog.missing.keys():
            raise ConfigError("; ".join(f"{name}: {self.catalog.missing[name]}" for name in models))

    async def reload(self, may_drop_keys: bool = True) -> None:
        """Raises ConfigError, and then changes nothing. Keys take effect whatever state the disks are in."""
        before, self._stamp = self._stamp, stamp(self.home.config)
        try:
            text, written = self._read()
            # The socket stays bound, so the need for a key is judged by the address in use.
            config = written.model_copy(update={"host": self.config.host, "port": self.config.port})
            check_exposure(config)
        except ConfigError as error:
            self.error = str(error)
            log.error("the old config stays in force: %s", error)
            raise
        if self.config.api_keys and not config.api_keys:
            if not may_drop_keys:
                self._stamp = before  # so that `watch` comes back to it
                raise ConfigError(f"{self.home.config} has just lost its API keys: try again in a moment")
            log.warning("the last API key was removed: requests now need no key")
        log.info("config reloaded" if written == config else "config reloaded; host and port need a restart")
        self.config, self.text, self.error = config, text, None
        self._notify()
        await self.rescan()

    async def catch_up(self) -> None:
        """Puts the file in force now, if it has changed. Raises ConfigError."""
        if self.error or self._stamp != stamp(self.home.config):
            await self.reload(may_drop_keys=False)

    async def write_table(self, name: str, keys: dict[str, Any] | None) -> None:
        """Sets or deletes `[models.NAME]`, unless a name would stop working. Raises ConfigError."""
        before = self.text
        text = await asyncio.to_thread(with_table, before, name, keys)
        if text == before:
            return
        build = partial(build_catalog, self._parse(text), self.home, self.command_line, self.catalog)
        check_edit(name, self.catalog, await asyncio.to_thread(build))
        replace_file(self.home.config, before, text)
        await self.reload()

    async def watch(self) -> None:
        seen, changed_at = self._stamp, 0.0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            previous, seen = seen, stamp(self.home.config)
            if seen != previous:  # an editor may be halfway through saving a changing file
                changed_at = time.monotonic()
            elif seen != self._stamp:
                with suppress(ConfigError):
                    await self.reload(may_drop_keys=time.monotonic() - changed_at >= _UNLOCK_SECONDS)
            elif self.catalog.missing and self._search_due():
                self.scan_if_stale()

    def _search_due(self) -> bool:
        """A model may be missing for months, so the longer nothing changes, the rarer the scans for it."""
        quiet = self._scanned - self._changed_at
        return time.monotonic() - self._scanned >= min(quiet / 10, _RAREST_SEARCH_SECONDS)

    def scan_if_stale(self) -> None:
        """Notice models that came, went or changed. On demand, so an idle daemon lets the disks sleep."""
        if time.monotonic() - self._scanned > _FRESH_SECONDS and not self._scan:
            self._start_scan()

    async def look_for_models(self) -> None:
        """For a request that asks what there is, or names a model that is not known."""
        self.scan_if_stale()
        if self._scan and (left := self._patient_until - time.monotonic()) > 0:
            await asyncio.wait([self._scan], timeout=left)

    async def check_files(self, name: str | None, kind: ModelKind | None = None) -> None:
        """Brings the model that a request names up to date with its files. No other disk is waited for."""
        if name and name.removesuffix(":latest") not in self.catalog.models:
            await self.look_for_models()  # it may have just arrived
        if not (known := self.catalog.resolve(name, kind)):
            return
        try:
            async with asyncio.timeout(deadline.SECONDS):
                if earlier := self._checks.get(known):  # it may have looked before this request arrived
                    await asyncio.wait([earlier])
                if known not in self._checks:
                    self._checks[known] = asyncio.create_task(self._check(known))
                await asyncio.shield(self._checks[known])
        except TimeoutError:
            raise RequestError(f"the disk that holds {known} does not answer", Fault.UNAVAILABLE) from None

    async def _check(self, name: str) -> None:
        """Usually one `stat` of each of the model's files. Only after a change are they read again."""
        try:
            model = self.catalog.models.get(name)
            watched = model and model.checkpoint.watched + model.also_watched
            if watched and not await asyncio.wrap_future(deadline.in_own_thread(watched.changed)):
                return
            config = part = None
            while config is not self.config or part is None:  # a reload may overtake the read
                config = self.config
                read = partial(reread_model, name, config, self.home, self.command_line, self.catalog)
                part = await asyncio.wrap_future(deadline.in_own_thread(read))
            self._reread_during_scan |= part
            self._adopt(self.catalog.updated(part))
        finally:
            del self._checks[name]

    async def rescan(self) -> None:
        """Look at the disk now, since something is known to have changed."""
        await asyncio.wait([self._start_scan()], timeout=_RESCAN_PATIENCE_SECONDS)

    async def offer(self, name: str, folder: Path | None = None) -> None:
        """Add a model that is on disk to those on offer, until the daemon stops. Raises Unusable."""
        if not folder:
            folders = await asyncio.to_thread(lambda: find_models(search_folders(self.config, self.home)))
            folder = folders.get(name)
        if folder:
            if reason := (await asyncio.to_thread(read_checkpoint, folder)).unsupported:
                raise Unusable(reason)
            self.command_line = replace(self.command_line, added=self.command_line.added | {name: folder})
            await self.rescan()

    def _start_scan(self) -> asyncio.Task[None]:
        self._scan_due = True
        if self._scan is None:
            self._scan = asyncio.create_task(self._scan_while_due())
            self._patient_until = time.monotonic() + _SCAN_PATIENCE_SECONDS
        return self._scan

    async def _scan_while_due(self) -> None:
        try:
            while self._scan_due:
                self._scan_due = False
                arguments = self.config, self.home, self.command_line, self.catalog
                self._reread_during_scan = {}
                catalog = await asyncio.to_thread(build_catalog, *arguments)
                self._scanned = time.monotonic()
                # A slow scan must not bring back files that a request has since found replaced.
                self._adopt(catalog.updated(self._reread_during_scan))
        finally:
            self._scan = None

    def _adopt(self, catalog: Catalog) -> None:
        before, self.catalog = self.catalog, catalog
        for name, cause in catalog.missing.items() - before.missing.items():
            log.warning("%s cannot be loaded: %s", name, cause)
        for name in before.missing.keys() & catalog.models.keys():
            log.info("%s is back", name)
        for problem in set(catalog.folder_problems) - set(before.folder_problems):
            log.warning("%s", problem)
        if catalog != before:
            self._changed_at = time.monotonic()
            self._notify()

    def _notify(self) -> None:
        for listener in self.listeners:
            listener()

    def _read(self) -> tuple[str, Config]:
        text = read_text(self.home)
        if self.text.strip() and not text.strip():
            raise ConfigError(
                f"{self.home.config} is missing or empty. For the defaults, leave a comment in it"
            )
        return text, self._parse(text)

    def _parse(self, text: str) -> Config:
        config = parse_config(text, self.home).model_copy(update=self._flags)
        check_names(config, self.home, self.command_line.models)
        return config


LIVE_CONFIG = web.AppKey("live_config", LiveConfig)
