"""Converts a checkpoint's Python tokenizer to the `tokenizers` library, and checks that the ids agree.

Prompts are encoded in windows with offsets, and grammars need each token's bytes. A Python tokenizer
offers neither.
"""

from pathlib import Path
from typing import Any

from tiktoken import Encoding
from tokenizers import AddedToken, Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter, convert_slow_tokenizer

# Tokenizers differ in how they split case, contractions, digits, white space, punctuation and scripts.
_SAMPLES = (
    "The quick brown fox doesn't jump, and THEY'RE sure that it's 1234567.89 km away.",
    "def parseHTTPResponse(raw_bytes):\n\tif x  ==  {'a': [1, 2]}:\r\n        return  # done/\n\n\n",
    "  你好，世界abc。日本語のテキスト、한국어 Привет مرحبا नमस्ते ",
    "naïve cafe\u0301 ﬁ ２０２５ 🤔👍🏽\u00a0—",
)


def convert_tokenizer(own: Any, folder: Path) -> Tokenizer:
    """Raises `ValueError` unless the result gives the ids that `own` gives."""
    if encoding := next((value for value in vars(own).values() if isinstance(value, Encoding)), None):
        converted = _from_tiktoken(encoding, own.added_tokens_decoder)
    elif (folder / "tokenizer.json").exists():
        converted = Tokenizer.from_file(str(folder / "tokenizer.json"))
    else:
        converted = convert_slow_tokenizer(own)
    converted.no_padding()
    converted.no_truncation()
    expected = {text: own.encode(text, add_special_tokens=False) for text in _SAMPLES}
    expected |= {token.content: [index] for index, token in own.added_tokens_decoder.items()}
    for text, ids in expected.items():
        if (found := converted.encode(text, add_special_tokens=False).ids) != ids:
            raise ValueError(
                f"mlxd cannot reproduce {type(own).__name__}, which encodes {text!r} as {ids} and not {found}"
            )
    return converted


def _from_tiktoken(encoding: Encoding, declared: dict[int, AddedToken]) -> Tokenizer:
    """transformers alone would split text by GPT-4's pattern, and number the special tokens anew."""
    ranks = encoding._mergeable_ranks
    converter = TikTokenConverter(pattern=encoding._pat_str)
    converter.load_tiktoken_bpe = lambda tiktoken_url: ranks
    tokenizer = converter.converted()
    names = {index: name for name, index in encoding._special_tokens.items()}
    names |= {index: token.content for index, token in declared.items()}
    # An added token takes the next free id, so ids that have no name get a placeholder.
    tokenizer.add_tokens(
        [
            AddedToken(
                names.get(index, f"<|reserved_token_{index}|>"),
                special=index not in declared or declared[index].special,
                normalized=False,
            )
            for index in range(len(ranks), max(names, default=0) + 1)
        ]
    )
    return tokenizer
