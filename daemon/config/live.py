"""The config in force. It follows the file and the models on disk, and outlasts a mistake in either."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiohttp import web

from ..home import Home
from .catalog import Catalog, CommandLine, build_catalog
from .discovery import absolute
from .file import ConfigError, read_config, validate
from .network import check_exposure
from .schema import Config, ModelSettings

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_FRESH_SECONDS = 2  # how long a look at the disk is trusted
_SCAN_PATIENCE_SECONDS = 0.5  # a sleeping or forbidden disk must not hold up requests
PATH_FLAGS = ("chat_template", "mtp_path", "draft_model")


class LiveConfig:
    config: Config
    catalog: Catalog

    def __init__(self, home: Home, models: dict[str, Path], flags: dict[str, Any]) -> None:
        """`flags` are keys of `Config` or `ModelSettings`, and overrule the file."""
        self.home = home
        self.listeners: list[Callable[[], None]] = []
        self.error: str | None = None  # why the file on disk is not the one in force
        own = {key: value for key, value in flags.items() if key in Config.model_fields}
        settings = {key: _from_here(key, value) for key, value in flags.items() if key not in own}
        checked = validate(Config, own, "the command line")
        self._flags = {key: getattr(checked, key) for key in own}
        self.command_line = CommandLine(
            models, validate(ModelSettings, settings, "the command line").stated()
        )
        self._lock = asyncio.Lock()
        self._scan: asyncio.Task[None] | None = None
        self._patient_until = 0.0
        self._stamp = self._file_stamp()
        self.config = self._read()
        check_exposure(self.config)
        self.catalog = self._build_and_warn(self.config)
        self._scanned = time.monotonic()

    async def reload(self) -> None:
        """Raises ConfigError, and then changes nothing."""
        async with self._lock:
            self._stamp = self._file_stamp()
            try:
                written = self._read()
                # The socket stays bound, so the need for a key is judged by the address in use.
                config = written.model_copy(update={"host": self.config.host, "port": self.config.port})
                check_exposure(config)
                catalog = await asyncio.to_thread(self._build_and_warn, config)
            except ConfigError as error:
                self.error = str(error)
                log.error("the old config stays in force: %s", error)
                raise
            log.info(
                "config reloaded" if written == config else "config reloaded; host and port need a restart"
            )
            self.error = None
            self._adopt(config, catalog)

    async def watch(self) -> None:
        seen = self._stamp
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            previous, seen = seen, self._file_stamp()
            if seen == previous != self._stamp:  # an editor may be halfway through saving a changing file
                with suppress(ConfigError):
                    await self.reload()

    async def look_for_models(self) -> None:
        """Notice models that came or went. Done on demand, so that an idle daemon lets the disks sleep."""
        if self.command_line.models:
            return
        stale = time.monotonic() - self._scanned > _FRESH_SECONDS
        if stale and (self._scan is None or self._scan.done()):
            self._scan = asyncio.create_task(self._rescan())
            self._patient_until = time.monotonic() + _SCAN_PATIENCE_SECONDS
        if self._scan and not self._scan.done() and (left := self._patient_until - time.monotonic()) > 0:
            await asyncio.wait([self._scan], timeout=left)

    async def _rescan(self) -> None:
        async with self._lock:
            with suppress(ConfigError):  # a configured model is gone: loading it will say so
                self._adopt(self.config, await asyncio.to_thread(self._build, self.config))
            self._scanned = time.monotonic()

    def _adopt(self, config: Config, catalog: Catalog) -> None:
        if (config, catalog) != (self.config, self.catalog):
            self.config, self.catalog = config, catalog
            for listener in self.listeners:
                listener()

    def _read(self) -> Config:
        return read_config(self.home).model_copy(update=self._flags)

    def _build(self, config: Config) -> Catalog:
        return build_catalog(config, self.home, self.command_line)

    def _build_and_warn(self, config: Config) -> Catalog:
        for folder in config.model_folders:
            try:
                os.listdir(absolute(folder, self.home))
            except OSError as error:  # an unplugged disk is no reason to serve nothing
                log.warning("model_folders: %s cannot be read: %s", error.filename, error.strerror)
        return self._build(config)

    def _file_stamp(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            status = self.home.config.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns


def _from_here(key: str, value: Any) -> Any:
    """Paths on the command line start at the working directory, not at the config's folder."""
    return str(Path(value).absolute()) if key in PATH_FLAGS and os.path.exists(value) else value


LIVE_CONFIG = web.AppKey("live_config", LiveConfig)
