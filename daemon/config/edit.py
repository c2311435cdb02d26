"""Changes a `[models.NAME]` table of `config.toml`, and nothing else in the file."""

import os
import tempfile
import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Item, Table

from .file import ConfigError, key_path

# What can be set over HTTP. None of these names a path or a host, runs code or concerns API keys.
EDITABLE = (
    *("system", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "max_tokens", "context"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("thinking", "reasoning_effort", "thinking_budget", "speculation", "pinned", "idle_timeout", "kv_bits"),
)
# On a table's header. It is a comment so that the file's format stays what earlier releases read.
_MARK = "# made by mlxd, which may replace or delete it"
_DELETED = "mlxd: deleted header"
_FIRST_LINE = "# mlxd's settings\n"  # an empty file would be taken for one that is half saved


def written_tables(text: str) -> dict[str, dict[str, Any]]:
    """As the file spells them: a time is still "15m"."""
    return tomllib.loads(text).get("models", {})


@lru_cache(1)
def own_tables(text: str) -> frozenset[str]:
    """The tables that mlxd made, less those to which the user has added a key that only the file can set."""
    try:
        tables = tomlkit.parse(text).get("models", {}) if _MARK in text else {}
    except TOMLKitError:  # it refuses a few layouts that the server's parser reads
        return frozenset()
    marked = (name for name in tables if isinstance(tables[name], Table))
    marked = (name for name in marked if tables[name].trivia.comment.strip() == _MARK)
    return frozenset(name for name in marked if tables[name].keys() <= {"model", *EDITABLE})


def with_table(text: str, name: str, keys: dict[str, Any] | None) -> str:
    """The text in which that table has exactly these keys, or is gone. Every comment is kept."""
    wanted = tomllib.loads(text)
    before = wanted.setdefault("models", {}).pop(name, None)
    if keys is not None:
        wanted["models"][name] = keys
    try:
        edited = _appended(text, name, keys or {}) if before is None else _changed(text, name, before, keys)
        # In rare layouts tomlkit misplaces keys or drops comments. A deleted table takes only its mark along.
        keeps_comments = _comment_signs(edited) >= _comment_signs(text) - (keys is None)
        if keeps_comments and {"models": {}} | tomllib.loads(edited) == wanted:
            return edited if edited.strip() else _FIRST_LINE
    except (ValueError, TOMLKitError):
        pass
    raise ConfigError(f"{key_path('models', name)} cannot be written in this file's layout: edit the file")


def _comment_signs(text: str) -> int:
    return text.count("#") - str(tomllib.loads(text)).count("#")


def _appended(text: str, name: str, keys: dict[str, Any]) -> str:
    table = tomlkit.table()
    table.comment(_MARK)
    table.update(keys)
    start = (text if text.strip() else _FIRST_LINE).removesuffix("\n") + "\n"
    return start + "\n" * (not start.endswith("\n\n")) + tomlkit.dumps({"models": {name: table}})


def _changed(text: str, name: str, before: dict[str, Any], keys: dict[str, Any] | None) -> str:
    document = tomlkit.parse(text)
    table, kept = document["models"][name], keys or {}  # pyright: ignore[reportIndexIssue]
    assert isinstance(table, dict)
    # To tomlkit, the comments above the next table are the end of this one. What is added goes before them.
    body, below = table.value.body if isinstance(table, Table) else [], []
    while body and body[-1][0] is None:
        below.insert(0, body.pop())
    for key in before.keys() - kept.keys():
        if isinstance(table, Table) and isinstance(item := table.item(key), Item) and item.trivia.comment:
            table.add(tomlkit.comment(item.trivia.comment.removeprefix("#").strip()))
        del table[key]
    table.update({key: value for key, value in kept.items() if before.get(key) != value})
    body += below
    if keys is None and isinstance(table, Table):
        table.comment(_DELETED)  # deleting the table itself would take those comments along
    return "\n".join(line for line in document.as_string().split("\n") if not line.endswith(_DELETED))


def replace_file(path: Path, old: str, new: str) -> None:
    """Atomic, and refused unless the file still holds `old`. Keeps its symlink, mode, BOM and line ends."""
    target = Path(os.path.realpath(path))
    try:
        saved, mode = (target.read_bytes(), target.stat().st_mode) if target.exists() else (b"", 0o600)
        if not mode & 0o200 or (saved and not os.access(target, os.W_OK)):
            raise ConfigError(f"{path} is read-only")
        encoding = "utf-8-sig" if saved.startswith(b"\xef\xbb\xbf") else "utf-8"
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".mlxd-") as scratch:
            draft = Path(scratch, target.name)
            with draft.open("w", encoding=encoding, newline="\r\n" if b"\r\n" in saved else "\n") as file:
                file.write(new)
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(mode)
            if (target.read_text("utf-8-sig") if target.exists() else "") != old:
                raise ConfigError(f"{path} was edited meanwhile, so nothing was written: try again")
            draft.replace(target)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}") from None
