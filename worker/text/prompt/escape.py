"""Keeps a request's text from becoming control tokens.

A noncharacter, BREAK, goes inside whatever would spell one. The tokenizer looks for control tokens
before it normalizes, so it finds none there; its normalizer then removes BREAK, and the text is
tokenized as it was written. Text with nothing to escape is left alone.
"""

import re
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from tokenizers import Regex, normalizers

BREAK = "\ufdd0"
_LITERAL = "\ufdd1"  # after a BREAK: that one was in the text itself
# Places that are marked for the template's run, and found again in its output.
END_OF_PREFILL = BREAK + "\ufdd2" + BREAK
REMARK = BREAK + "\ufdd3{}" + BREAK


class Escaper:
    def __init__(self, controls: Collection[str]) -> None:
        by_first = groupby(sorted(controls), key=lambda text: text[0])
        self._openers = {  # for each first character, the places where it opens a control token
            first: re.compile(f"{re.escape(first)}(?={any_of(text[1:] for text in group)})")
            for first, group in by_first
        }
        # A template may put its own brackets, or a neighbouring string, against either end of a string.
        self._insides = {
            inside for text in controls for inside in (text[1:-1], text[1:-1].lstrip("/")) if inside
        }
        self._beginnings = {text[:end] for text in controls for end in range(1, len(text))}
        self._longest = max(map(len, controls), default=0)

    def text(self, text: str) -> str:
        text = keep_breaks(text)
        firsts = [first for first in self._openers if first in text]  # far quicker than the pattern
        for first in firsts:
            text = self._openers[first].sub(first.replace("\\", r"\\") + BREAK, text)
        inside = text[: self._longest].partition(">")[0]
        if inside in self._insides:
            text = inside + BREAK + text[len(inside) :]
        end = len(text.rstrip())
        for first in firsts:
            start = text.rfind(first, max(0, end - self._longest), end)
            if start >= 0 and text[start:end] in self._beginnings:
                return text[:end] + BREAK + text[end:]
        return text

    def data(self, value: Any) -> Any:
        """Escapes every string in JSON-like data, keys included."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return value


def keep_breaks(text: str) -> str:
    return text.replace(BREAK, BREAK + _LITERAL)


def unescaping_normalizers() -> list[normalizers.Normalizer]:
    return [
        normalizers.Replace(Regex(f"{BREAK}(?!{_LITERAL})"), ""),
        normalizers.Replace(BREAK + _LITERAL, BREAK),
    ]


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts, shaped as a trie: a vocabulary can have thousands."""
    texts = sorted(set(texts))
    if len(texts) <= 1:
        return re.escape(texts[0]) if texts else "(?!)"
    groups = groupby(filter(None, texts), key=lambda text: text[0])
    branches = [re.escape(first) + any_of(text[1:] for text in group) for first, group in groups]
    return f"(?:{'|'.join(branches)})" + ("" if texts[0] else "?")
