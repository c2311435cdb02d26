"""Reads what a checkpoint says about text: its tokenizer, templates and end tokens."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import convert_slow_tokenizer

from ...protocol.checkpoint import read_json


@dataclass(frozen=True)
class TextFiles:
    tokenizer: Tokenizer
    templates: dict[str, str]  # "default", and "tool_use" where tools have a template of their own
    named_tokens: dict[str, Any]  # bos_token, eos_token and their like, which templates read
    declared_ends: frozenset[int]


class _TokenizerFile(msgspec.Struct):
    decoder: Any = None


def read_text_files(folder: Path, trust_remote_code: bool = False) -> TextFiles:
    loaded = _load_tokenizer(folder, trust_remote_code)
    fast = isinstance(loaded, PreTrainedTokenizerFast)
    tokenizer: Tokenizer = loaded.backend_tokenizer if fast else convert_slow_tokenizer(loaded)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    templates = loaded.chat_template or read_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(templates, str):
        templates = {"default": templates}

    config = read_json(folder / "config.json")
    sources = (config, config.get("text_config") or {}, read_json(folder / "generation_config.json"))
    ends = [loaded.eos_token_id]
    for declared in (source.get("eos_token_id") for source in sources):
        ends += declared if isinstance(declared, list) else [declared]
    return TextFiles(
        tokenizer,
        {name: source.removeprefix("\ufeff") for name, source in templates.items()},
        dict(loaded.special_tokens_map),
        frozenset(token for token in ends if isinstance(token, int)),
    )


def decoder_steps(tokenizer: Tokenizer) -> set[str]:
    """The kinds of step by which the tokenizer decodes, such as "ByteLevel" or "ByteFallback"."""
    return _steps(tokenizer.decoder and json.loads(tokenizer.decoder.__getstate__()))


def _steps(decoder: dict[str, Any] | None) -> set[str]:
    return {decoder["type"]}.union(*map(_steps, decoder.get("decoders", ()))) if decoder else set()


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    file = folder / "tokenizer.json"
    has_own_code = "auto_map" in read_json(folder / "tokenizer_config.json")
    if file.exists() and has_own_code and not trust_remote_code:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    try:
        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception:
        if has_own_code or not file.exists():
            raise
        # It also validates config.json, and rejects in many ways what mlx-lm loads.
        return PreTrainedTokenizerFast.from_pretrained(folder)
    if not file.exists():
        if len(loaded) <= len(loaded.added_tokens_decoder) + 1:
            raise ValueError(f"{folder} has no tokenizer: tokenizer.json is missing")
        return loaded
    # The declared class rebuilds the tokenizer its own way, which garbles a vocabulary of another kind.
    steps = _steps(msgspec.json.decode(file.read_bytes(), type=_TokenizerFile).decoder)
    fast = isinstance(loaded, PreTrainedTokenizerFast)
    if fast and ("ByteLevel" in steps) == ("ByteLevel" in decoder_steps(loaded.backend_tokenizer)):
        return loaded
    return PreTrainedTokenizerFast.from_pretrained(folder)
