"""Everything in a tiny checkpoint but its weights: a byte-level tokenizer, a template and the config."""

import itertools
import json
import string
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

CONTEXT = 32768

_TEMPLATES = Path(__file__).parent / "templates"
_MERGES = 'Ġ t|h e|Ġt he|i n|e r|Ġ a|o n|r e|Ġ s|a t|Ġ w|e n|` `|`` `|" :|" ,|{ "|" }|. Ċ|Ċ Ċ|Ġ Ġ'


@dataclass(frozen=True)
class Family:
    special: tuple[str, ...]  # flagged special, as in the real tokenizer
    plain: tuple[str, ...]  # single tokens that are not flagged special
    eos: tuple[str, ...]  # declared end tokens; the first is the tokenizer's own
    bos: str | None = None
    words: tuple[str, ...] = ()  # ordinary text that is one token in the real vocabulary

    @property
    def markers(self) -> tuple[str, ...]:
        return self.special + self.plain


# <|endoftext|> is left undeclared, as in many converted Qwen checkpoints.
_QWEN = Family(
    special=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    plain=("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    eos=("<|im_end|>",),
)
FAMILIES = {
    "qwen3": _QWEN,
    "qwen3.6": _QWEN,
    "harmony": Family(
        special=(
            *("<|startoftext|>", "<|endoftext|>", "<|return|>", "<|constrain|>", "<|channel|>"),
            *("<|start|>", "<|end|>", "<|message|>", "<|call|>"),
        ),
        plain=(),
        eos=("<|return|>", "<|endoftext|>", "<|call|>"),
        bos="<|startoftext|>",
        words=("assistant", "analysis", "final", "commentary"),
    ),
    "gemma4": Family(
        special=(
            *("<eos>", "<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", "<|tool>"),
            *("<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
        ),
        plain=(),
        eos=("<eos>", "<turn|>", "<|tool_response>"),
        bos="<bos>",
        words=("thought",),
    ),
}


def make_tokenizer(family: Family, size: int = 512) -> Tokenizer:
    """Every byte, a few merges, filler up to `size` tokens in all, and the family's markers last."""
    words = [(word[:i], word[i]) for word in family.words for i in range(1, len(word))]
    merges = list(dict.fromkeys(words + [tuple(merge.split(" ")) for merge in _MERGES.split("|")]))
    pieces = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges])
    filler = ("".join(p) for n in (3, 4) for p in itertools.product("Ġ" + string.ascii_letters, repeat=n))
    while len(pieces) + len(family.markers) < size:
        pieces[next(filler)] = None
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(family.special))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in family.plain])
    return tokenizer


def write_metadata(
    folder: Path, config: dict, family: str | Family = "qwen3", size: int = 512, template: str | None = None
) -> Tokenizer:
    """Write all the files but the weights. `config` is completed with the vocabulary, end token and context.

    `template` is Jinja text to use in place of the family's own.
    """
    declared = FAMILIES[family] if isinstance(family, str) else family
    tokenizer = make_tokenizer(declared, size)
    eos = [tokenizer.token_to_id(marker) for marker in declared.eos]
    derived = {
        "vocab_size": tokenizer.get_vocab_size(),
        "eos_token_id": eos[0],
        "max_position_embeddings": CONTEXT,
    }
    files = {
        "config.json": derived | config,
        "generation_config.json": {"eos_token_id": eos},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": declared.eos[0],
            "bos_token": declared.bos,
            "model_max_length": CONTEXT,
            "clean_up_tokenization_spaces": False,
            "chat_template": template or (_TEMPLATES / f"{family}.jinja").read_text(encoding="utf-8"),
            "added_tokens_decoder": {
                tokenizer.token_to_id(m): {
                    "content": m,
                    "special": m in declared.special,
                    "normalized": False,
                }
                for m in declared.markers
            },
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer
