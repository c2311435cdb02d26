"""Reads what a checkpoint says about text: its tokenizer, templates and end tokens."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from ....protocol.checkpoint import read_json
from ....protocol.model_config import needs_mlx_vlm
from ..tidy import tidied
from .supplied import deepseek_v4_template, with_generation_prompt

_JSON_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")


@dataclass(frozen=True)
class TextFiles:
    tokenizer: Tokenizer
    templates: dict[str, str]  # "default", and "tool_use" where tools have a template of their own
    named_tokens: dict[str, Any]  # bos_token, eos_token and their like, which templates read
    declared_ends: frozenset[int]
    opening: list[int]  # what the tokenizer puts before a text


def read_text_files(folder: Path, trust_remote_code: bool = False) -> TextFiles:
    try:
        settings = read_json(folder / "tokenizer_config.json")
        with tidied(folder) as view:
            loaded, tokenizer = _load_tokenizer(view, "auto_map" in settings, trust_remote_code)
    except Exception as error:  # `tokenizers` raises plain `Exception`, and names no file
        raise ValueError(f"the tokenizer in {_file_at_fault(folder)} cannot be loaded: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    opening = _add_bos_and_eos(tokenizer, settings, loaded.bos_token_id, loaded.eos_token_id)

    templates = loaded.chat_template or read_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(templates, str):
        templates = {"default": templates}

    config = read_json(folder / "config.json")
    if needs_mlx_vlm(config) and config["model_type"] == "deepseek_v4":
        templates["default"] = deepseek_v4_template(templates.get("default", ""))
    sources = (config, config.get("text_config") or {}, read_json(folder / "generation_config.json"))
    ends = [loaded.eos_token_id]
    for declared in (source.get("eos_token_id") for source in sources):
        ends += declared if isinstance(declared, list) else [declared]
    return TextFiles(
        tokenizer,
        {name: with_generation_prompt(source.removeprefix("\ufeff")) for name, source in templates.items()},
        dict(loaded.special_tokens_map) or _tokens_in_config(config, tokenizer),
        frozenset(token for token in ends if isinstance(token, int)),
        opening,
    )


def _load_tokenizer(folder: Path, has_own_code: bool, trust_remote_code: bool) -> tuple[Any, Tokenizer]:
    """transformers' tokenizer, which knows the templates and named tokens, and the one that encodes."""
    if (folder / "tokenizer.json").exists() and not (has_own_code and trust_remote_code):
        # AutoTokenizer would keep only the file's vocabulary, and take the rules for splitting text from the
        # declared class. Many models declare a class whose rules they were not trained with.
        loaded: Any = PreTrainedTokenizerFast.from_pretrained(folder)
        return loaded, loaded.backend_tokenizer
    if has_own_code and not trust_remote_code:  # transformers would guess how that code splits text
        raise ValueError("it is Python code, with no tokenizer.json. To run it, set trust_remote_code")
    # These are slow to import, and seldom needed.
    from transformers import AutoTokenizer

    from .conversion import convert_tokenizer

    # tiktoken would keep a copy of the vocabulary for each path, and read that after the file has changed.
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if len(loaded) <= len(loaded.added_tokens_decoder) + 1:
        raise ValueError("tokenizer.json is missing")
    fast = isinstance(loaded, PreTrainedTokenizerFast)
    return loaded, loaded.backend_tokenizer if fast else convert_tokenizer(loaded, folder)


def _add_bos_and_eos(
    tokenizer: Tokenizer, config: dict[str, Any], bos: int | None, eos: int | None
) -> list[int]:
    """Honours `add_bos_token` and `add_eos_token`, and returns the tokens that then go before a text.

    They count on a side where `tokenizer.json` puts nothing. transformers 4 read them so, and models were
    trained that way. Version 5 ignores both.
    """
    framed = tokenizer.encode("a")
    text_at = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None] or [0]
    own = before, after = framed.ids[: text_at[0]], framed.ids[text_at[-1] + 1 :]
    if not before and config.get("add_bos_token") and bos is not None:
        before = [bos]
    if not after and config.get("add_eos_token") and eos is not None:
        after = [eos]
    if (before, after) != own:
        tokenizer.post_processor = TemplateProcessing(
            single="before $A after",
            pair="before $A after before:1 $B:1 after:1",
            special_tokens=[
                {"id": side, "ids": ids, "tokens": [tokenizer.id_to_token(token) for token in ids]}
                for side, ids in (("before", before), ("after", after))
            ],
        )
    return before


def _file_at_fault(folder: Path) -> Path:
    """The first of the tokenizer's files that cannot be parsed by itself, or else the folder."""
    parsers = {
        "tokenizer.json": Tokenizer.from_str,
        "chat_template.jinja": str,
        "*_templates/[!.]*.jinja": str,
    }
    for pattern, parse in (parsers | dict.fromkeys(_JSON_FILES, json.loads)).items():
        for file in folder.glob(pattern):
            try:
                parse(file.read_text("utf-8-sig"))
            except Exception:
                return file
    return folder


def _tokens_in_config(config: dict[str, Any], tokenizer: Tokenizer) -> dict[str, str]:
    """For old checkpoints, such as GPT-2, whose tokenizer files name no special tokens."""
    ids = {name: config.get(f"{name}_id") for name in ("bos_token", "eos_token")}
    return {
        name: text
        for name, token in ids.items()
        if isinstance(token, int) and token >= 0 and (text := tokenizer.id_to_token(token))
    }


def same_vocabulary(a: Path, b: Path, trust_remote_code: bool = False) -> bool:
    """Whether an id means the same to both models. Either may have added tokens that the other lacks."""
    first, second = (read_text_files(folder, trust_remote_code).tokenizer for folder in (a, b))
    if first.get_vocab(with_added_tokens=False) != second.get_vocab(with_added_tokens=False):
        return False
    added, other = first.get_added_tokens_decoder(), second.get_added_tokens_decoder()
    return all(added[token].content == other[token].content for token in added.keys() & other.keys())
