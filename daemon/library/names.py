"""The ways in which people write a model's name."""

import re
from urllib.parse import unquote

from ..config.catalog import Catalog
from . import LibraryError

_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/([^?#]*).*|hf://(.*)", re.IGNORECASE)
_OLLAMA_NAME = re.compile(r"[\w./-]+:[\w.-]+", re.ASCII)
_PARAMETERS = re.compile(r"(?:e|\d+x)?\d+(?:\.\d+)?[bm]")
_SEAM = re.compile(r"(?<=[a-z])(?=\d)")


def hub_name(reference: str) -> str:
    """OWNER/MODEL for any address of a model on Hugging Face. Other names come back as they are."""
    name = reference.strip()
    if not name.isprintable():
        raise LibraryError(f"{name[:200]!r} is no model's name: it holds a control character")
    address = _ADDRESS.fullmatch(name)
    if not address:
        return name.removesuffix(":latest") if "/" in name else name
    parts = unquote(address[1] or address[2] or "").strip("/").split("/")
    if parts[2:3] in (["tree"], ["blob"], ["resolve"]) and parts[3:4] not in ([], ["main"]):
        raise LibraryError(f"{reference} names the revision {parts[3]}, and mlxd pulls only main")
    return "/".join(parts[:2]).partition(":")[0].removesuffix(".git")  # Ollama adds a GGUF file's tag


def names_a_part(reference: str) -> bool:
    """Whether an address goes on past the model, to a file, a folder or the tag of a GGUF file."""
    rest = unquote(reference).strip().partition(hub_name(reference))[2]
    return re.split(r"[?#]", rest)[0].rstrip("/") not in ("", ".git", ":latest", "/tree/main")


def is_ollama_name(name: str) -> bool:
    return bool(_OLLAMA_NAME.fullmatch(name))


def is_offered(catalog: Catalog, name: str) -> bool:
    """Under that name, with or without `:latest`. The fallback does not count."""
    bare = name.removesuffix(":latest")
    return bool(catalog.models.keys() & {bare, f"{bare}:latest"})


def search_words(name: str) -> list[str]:
    """What to search for to find conversions of an Ollama name, or of a repository of GGUF files."""
    model, _, tag = name.lower().rpartition("/")[2].partition(":")
    return [re.sub(r"[-_.]gguf$", "", model), *filter(_PARAMETERS.fullmatch, tag.split("-"))]


def spellings(word: str) -> set[str]:
    """Ollama's `gemma3` is the Hub's `gemma-3`, but its `qwen3` is `Qwen3`."""
    return {word, _SEAM.sub("-", word, count=1)}


def has_word(name: str, word: str) -> bool:
    """Hyphens do not count, and a number must be whole: `8b` is not in `1.8B` or `8bit`."""
    parts = re.split(r"[-_]", _SEAM.sub("-", word.lower()))
    before = r"(?<![\w.])" if word[0].isdigit() else ""
    after = r"(?!\.?\d)" if word[-1].isdigit() else ""
    after += r"(?![a-z])" if word[0].isdigit() else ""
    pattern = before + "-?".join(map(re.escape, parts)) + after
    return bool(re.search(pattern, name.lower().replace("_", "-")))
