"""What each token stands for: its bytes, and whether it is text or a control token."""

import re
from collections.abc import Collection
from functools import cached_property

from tokenizers import Tokenizer

# Conversions often do not declare these as end tokens, and the model then runs on into the next turn.
TURN_ENDS = frozenset(
    {
        "</s>",
        "<EOT>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<eos>",
        "<turn|>",
        "<|END_OF_TURN_TOKEN|>",
        "<|end_of_text|>",
        "<|end_of_turn|>",
        "<|endoftext|>",
        "<|endofturn|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eom|>",
        "<|eot_id|>",
        "<|eot|>",
        "<|im_end|>",
        "<｜end▁of▁sentence｜>",
    }
)
_MARKERS = (TURN_ENDS - {"</s>"}) | {"<think>", "</think>", "<tool_call>", "</tool_call>"}


class Vocabulary:
    """`reserved` is the text of the templates and their format. An added token in it is a control token."""

    def __init__(self, tokenizer: Tokenizer, width: int, reserved: str) -> None:
        self.width = width
        added = tokenizer.get_added_tokens_decoder()
        # Hidden tokens never reach a client. Others, such as <think>, may, as models also write them as text.
        self.hidden = frozenset(
            token.content for token in added.values() if token.special or token.content[:2] in ("<|", "<｜")
        )
        self.controls: dict[str, int] = {
            token.content: index
            for index, token in added.items()
            if token.special or _is_control(token.content, reserved)
        }
        self.control_ids = frozenset(self.controls.values())
        self.bytes = _byte_table(tokenizer, width)
        for text, index in self.controls.items():
            self.bytes[index] = text.encode()
        self.strips_first_space = self._strips_first_space(tokenizer)

    def ids(self, names: Collection[str]) -> frozenset[int]:
        """Those of the named control tokens that the model can write."""
        return frozenset(
            index for name in names if (index := self.controls.get(name, self.width)) < self.width
        )

    def decode(self, tokens: list[int]) -> str:
        text = b"".join([self.bytes[token] for token in tokens]).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_first_space else text

    def spell(self, data: bytes) -> list[int]:
        """Text tokens for exactly these bytes, longest first. Bytes that no token covers are left out."""
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + 16), start, -1)
            end = next((end for end in ends if data[start:end] in self._text_ids), start + 1)
            if (token := self._text_ids.get(data[start:end])) is not None:
                tokens.append(token)
            start = end
        return tokens

    @cached_property
    def _text_ids(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.bytes) if token not in self.control_ids}

    def _strips_first_space(self, tokenizer: Tokenizer) -> bool:
        words = (token for token, data in enumerate(self.bytes) if data[:1] == b" " and data[1:].isalpha())
        word = next(words, None)
        return word is not None and not tokenizer.decode([word]).startswith(" ")


def possible_markers(tokenizer: Tokenizer) -> set[str]:
    added = tokenizer.get_added_tokens_decoder().values()
    return {token.content for token in added if token.special or _looks_like_marker(token.content)}


def _looks_like_marker(text: str) -> bool:
    """Tells markers from the runs of spaces and plain words that are also among added tokens."""
    return (
        len(text) > 2 and text[0] != " " and not (text[0].isalnum() or text[-1].isalnum() or text.isspace())
    )


def _is_control(text: str, reserved: str) -> bool:
    # Some added tokens are HTML tags, and so ordinary text, as Gemma's "</s>" is.
    always = (text[:2] in ("<|", "<｜") and text[-1] == ">") or text in _MARKERS
    return always or (_looks_like_marker(text) and any(map(str.isalpha, text)) and text in reserved)


def _byte_table(tokenizer: Tokenizer, width: int) -> list[bytes]:
    pieces = tokenizer.get_vocab()
    table = [b""] * max(width, max(pieces.values()) + 1)
    decoder = tokenizer.decoder.__getstate__().decode() if tokenizer.decoder else ""  # as JSON
    steps = set(re.findall(r'"type":"(\w+)"', decoder))
    if "ByteLevel" in steps:
        alphabet = _byte_level_alphabet()
        added = tokenizer.get_added_tokens_decoder()
        for piece, token in pieces.items():
            mapped = piece.translate(alphabet).encode("latin-1", "ignore")
            table[token] = piece.encode() if token in added or len(mapped) < len(piece) else mapped
    elif steps & {"Metaspace", "ByteFallback"}:
        for piece, token in pieces.items():
            is_byte = len(piece) == 6 and piece.startswith("<0x") and piece.endswith(">")
            table[token] = bytes.fromhex(piece[3:5]) if is_byte else piece.replace("▁", " ").encode()
    else:
        # With any other decoder, a token's text is what it adds to the decoding of a token before it.
        anchor = min(pieces.values())
        skip = len(tokenizer.decode([anchor], skip_special_tokens=False))
        pairs = [[anchor, token] for token in pieces.values()]
        for (_, token), text in zip(
            pairs, tokenizer.decode_batch(pairs, skip_special_tokens=False), strict=True
        ):
            table[token] = text[skip:].encode()
    return table


def _byte_level_alphabet() -> dict[int, int]:
    """Printable bytes stand for themselves; the others are numbered from U+0100."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + index: byte for index, byte in enumerate(hidden)}
