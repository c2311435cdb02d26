"""The daemon's log. It holds names, counts and times, and never a prompt, a reply or a key."""

import logging
from logging.handlers import RotatingFileHandler
from pathlib import Path

from aiohttp.http_exceptions import HttpProcessingError

from .home import under_launchd

_FILE_BYTES = 10_000_000
_OLD_FILES = 4


def start_logging(file: Path) -> None:
    handlers: list[logging.Handler] = [
        RotatingFileHandler(file, "a", _FILE_BYTES, _OLD_FILES, "utf-8", errors="backslashreplace")
    ]
    if not under_launchd():  # launchd keeps standard error in a file that it never rotates
        handlers.append(logging.StreamHandler())
    logging.basicConfig(
        level=logging.INFO,
        format="%(asctime)s %(levelname)-7s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        handlers=handlers,
        force=True,
    )
    logging.getLogger("aiohttp.server").addFilter(_without_request_bytes)


def _without_request_bytes(record: logging.LogRecord) -> bool:
    """The HTTP parser's errors quote the line that it refused, which may be a key or a piece of a prompt."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg = f"refused a malformed HTTP request ({type(record.exc_info[1]).__name__})"
        record.args = record.exc_info = None
    return True
