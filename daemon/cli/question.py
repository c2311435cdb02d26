"""A user's message, with the files that they named."""

import base64
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ...protocol.files import is_image
from .display import aside, warn

Part = dict[str, Any]

# A path may hold spaces, so every word is tried as the start of one that ends at the next such suffix.
# Only ASCII counts as a word, since Chinese and Japanese put no space around a path.
_PATH = re.compile(
    r"(?<![\w./\\~=-])(?=(\S.{0,1023}?\.(?:png|jpe?g|webp|gif|hei[cf]|avif|tiff?|bmp|pdf))(?![\w/]|\.\w))",
    re.IGNORECASE | re.ASCII,
)


def user_message(text: str, files: Sequence[Part]) -> dict[str, Any]:
    return {"role": "user", "content": [*files, {"type": "text", "text": text}] if files else text}


def file_part(name: str, data: bytes) -> Part:
    # The server tells a file's format from its bytes, so the media type can be a generic one.
    url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    if is_image(data):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": Path(name).name, "file_data": url}}


def read_typed_paths(typed: str) -> list[Part]:
    """One path as it is, or several as a terminal writes those that are dropped on it."""
    try:
        names = [typed.strip()] if Path(typed.strip()).expanduser().is_file() else shlex.split(typed)
        return [file_part(name, Path(name).expanduser().read_bytes()) for name in names]
    except (OSError, RuntimeError, ValueError) as error:
        raise click.ClickException(f"The file cannot be read: {error}") from None


def attach_named_files(typed: str, vision: bool, pasted: Sequence[str] = ()) -> list[Part]:
    """The images and PDFs that one typed line names. Other text comes from elsewhere and may name any."""
    paths: dict[int, str] = {}  # by where they end, so that `my a.png` is not also read as `a.png`
    for match in _PATH.finditer("" if "\n" in typed.strip() else typed):
        # Terminals escape a path with backslashes, or quote it, and then write an apostrophe as '\''.
        path = os.path.expanduser(re.sub(r"\\(.)", r"\1", match[1].replace("'\\''", "'")))
        if os.path.isfile(path) and not any(match[1] in block for block in pasted):
            paths.setdefault(match.end(1), path)
    parts = []
    for path in dict.fromkeys(paths.values()):
        if vision or path.lower().endswith(".pdf"):
            parts += read_typed_paths(path)
            aside(f"Attached {path}")
        else:
            warn(f"{path} is not attached, as this model reads only text.")
    return parts


def is_dropped(pasted: str) -> bool:
    """Terminals paste the paths of files that are dropped on them, and nothing else."""
    try:
        return os.path.isfile(pasted.strip()) or all(map(os.path.isfile, shlex.split(pasted)))
    except ValueError:
        return False
