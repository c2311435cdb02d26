"""The tokens that go around a text: BOS, EOS and their like."""

from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing


def frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text, and after it."""
    framed = tokenizer.encode("a")
    text_at = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None] or [0]
    return framed.ids[: text_at[0]], framed.ids[text_at[-1] + 1 :]


def add_declared_frame(
    tokenizer: Tokenizer, config: dict[str, Any], bos: int | None, eos: int | None
) -> None:
    """Honours `add_bos_token` and `add_eos_token`, on a side where `tokenizer.json` puts nothing.

    transformers 4 did, so models were trained that way. Version 5 ignores both.
    """

    def declared(flag: str, token: int | None) -> list[int]:
        return [token] if config.get(flag) and token is not None else []

    before, after = frame(tokenizer)
    sides = {
        "before": before or declared("add_bos_token", bos),
        "after": after or declared("add_eos_token", eos),
    }
    if (sides["before"], sides["after"]) != (before, after):
        tokenizer.post_processor = TemplateProcessing(
            single="before $A after",
            pair="before $A after before:1 $B:1 after:1",
            special_tokens=[
                {"id": side, "ids": ids, "tokens": [tokenizer.id_to_token(token) for token in ids]}
                for side, ids in sides.items()
            ],
        )
