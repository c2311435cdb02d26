"""Agents read files with line numbers and write them bare, so the bare lines give better drafts."""

import re
from array import array
from collections.abc import Callable

from ....protocol.generation import Chat, Prompt
from ....protocol.lru_cache import LruCache

_NUMBERED = re.compile(r"\n *\d+(?:[\t→:]| ?\| ?)(.*)")  # as `cat -n`, `grep -n` and agents' tools write
_REMEMBERED_BYTES = 8 << 20


class UnnumberedLines:
    """Remembers each message's lines, so that a conversation's next turn tokenizes only what is new."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._remembered: LruCache[str, array[int]] = LruCache(_REMEMBERED_BYTES)

    def tokens(self, prompt: Prompt) -> "array[int]":
        tokens, messages = array("I"), prompt.messages if isinstance(prompt, Chat) else ()
        for message in messages:
            if text := "\n".join(_NUMBERED.findall("\n" + message.content)):
                if (own := self._remembered.get(text)) is None:
                    own = array("I", self._encode(text + "\n"))
                    self._remembered.put(text, own, text.__sizeof__() + own.__sizeof__())
                tokens += own
        return tokens
