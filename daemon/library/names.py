"""The ways in which people write a model's name."""

import re
import unicodedata
from collections.abc import Iterable
from urllib.parse import unquote

from ..catalog.catalog import Catalog
from ..config.file import spelled_as
from . import LibraryError

_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/([^?#]*).*|hf://(.*)", re.IGNORECASE)
_PAGES = ("blob", "commit", "commits", "discussions", "raw", "resolve", "settings", "tree")  # of a model
_OLLAMA_NAME = re.compile(r"[\w./-]+:[\w.-]+", re.ASCII)
_PARAMETERS = re.compile(r"(?:e|\d+x)?\d+(?:\.\d+)?[bm]")
_LETTER_TO_DIGIT = re.compile(r"(?<=[a-z])(?=\d)")


def hub_name(reference: str) -> str:
    """OWNER/MODEL or OWNER/MODEL/VARIANT for an address on Hugging Face. Other names stay as they are."""
    return _parse(reference)[0]


def names_a_part(reference: str) -> bool:
    """Whether an address goes on past the model, to a file, another page or the tag of a GGUF file."""
    return _parse(reference)[1]


def _parse(reference: str) -> tuple[str, bool]:
    name = reference.strip()
    if not unquote(name).isprintable():
        raise LibraryError(f"{name[:200]!r} is no model's name: it holds a control character")
    address = _ADDRESS.fullmatch(name)
    if not address:
        return name.removesuffix(":latest").rstrip("/") if "/" in name.strip("/") else name, False
    path, _, tag = unquote(address[1] or address[2] or "").strip("/").partition(":")
    parts = path.split("/")
    repository, rest = "/".join(parts[:2]).removesuffix(".git"), parts[2:]
    is_part = tag not in ("", "latest")  # Ollama names a GGUF file by a tag
    if rest and rest[0] in _PAGES:
        page, revision, rest = rest[0], rest[1:2], rest[2:]
        if page in ("tree", "blob", "resolve") and revision not in ([], ["main"]):
            raise LibraryError(
                f"{name[:200]} names the revision {revision[0][:200]}, and mlxd pulls only main"
            )
        if page != "tree":
            rest, is_part = rest[:-1], True
    return "/".join([repository, *rest[:1]]), is_part or len(rest) > 1


def split_name(name: str) -> tuple[str, str]:
    """The repository, and the variant or ""."""
    parts = name.split("/", 2)
    return "/".join(parts[:2]), "".join(parts[2:])


def names_like(typed: str, names: Iterable[str]) -> list[str]:
    """Those that it spells, in any case and with or without the owner. Failing that, those that it begins."""
    typed = _folded(typed).removesuffix(":latest")
    forms = {name: (_folded(name), _folded(name).partition("/")[2]) for name in names}
    whole = [name for name, spelled in forms.items() if typed in spelled]
    return whole or [name for name, (_, model) in forms.items() if model.startswith(f"{typed}-")]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def is_ollama_name(name: str) -> bool:
    return bool(_OLLAMA_NAME.fullmatch(name))


def is_offered(catalog: Catalog, name: str) -> bool:
    """Under that name, with or without `:latest`. The fallback does not count."""
    bare = name.removesuffix(":latest")
    return bool(catalog.models.keys() & {spelled_as(bare, catalog.entries), f"{bare}:latest"})


def search_words(name: str) -> list[str]:
    """What to search for to find conversions of an Ollama name, or of a repository of GGUF files."""
    model, _, tag = name.lower().rpartition("/")[2].partition(":")
    return [re.sub(r"[-_.]gguf$", "", model), *filter(_PARAMETERS.fullmatch, tag.split("-"))]


def spellings(word: str) -> set[str]:
    """Ollama's `gemma3` is the Hub's `gemma-3`, but its `qwen3` is `Qwen3`."""
    return {word, _LETTER_TO_DIGIT.sub("-", word, count=1)}


def has_word(name: str, word: str) -> bool:
    """Hyphens do not count, and a number must be whole: `8b` is not in `1.8B` or `8bit`."""
    parts = re.split(r"[-_]", _LETTER_TO_DIGIT.sub("-", word.lower()))
    before = r"(?<![\w.])" if word[0].isdigit() else ""
    after = r"(?!\.?\d)" if word[-1].isdigit() else ""
    after += r"(?![a-z])" if word[0].isdigit() else ""
    pattern = before + "-?".join(map(re.escape, parts)) + after
    return bool(re.search(pattern, name.lower().replace("_", "-")))
