"""The tokens that go around a text: BOS, EOS and their like."""

from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing


def settle_frame(tokenizer: Tokenizer, config: dict[str, Any], bos: int | None, eos: int | None) -> list[int]:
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
