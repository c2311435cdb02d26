"""A user's message, with any images."""

import base64
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click


def user_message(text: str, images: Sequence[bytes]) -> dict[str, Any]:
    if not images:
        return {"role": "user", "content": text}
    # The server tells an image's format from its bytes, so the media type can be a generic one.
    urls = (f"data:application/octet-stream;base64,{base64.b64encode(image).decode()}" for image in images)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def read_typed_paths(typed: str) -> list[bytes]:
    """One path as it is, or several as a terminal writes those that are dropped on it."""
    try:
        names = [typed.strip()] if Path(typed.strip()).expanduser().is_file() else shlex.split(typed)
        return [Path(name).expanduser().read_bytes() for name in names]
    except (OSError, RuntimeError, ValueError) as error:
        raise click.ClickException(f"The image cannot be read: {error}") from None
