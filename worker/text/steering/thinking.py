"""Ends a thought: exactly at its budget, or gracefully at the end of a sentence."""

from collections.abc import Callable
from dataclasses import dataclass

from .masks import Mask, only
from .signals import ConfidentRun, Loop, Sentences

_LONGEST_WAIT = 64
_BUDGET_OVERRUN = 3
_LIMIT_WITHOUT_BUDGET = 2048


def character_ends(table: list[bytes]) -> dict[int, Mask]:
    """By the number of bytes that a character lacks: the tokens that add to it and start no other."""
    tokens: dict[int, list[int]] = {1: [], 2: [], 3: []}
    continuation = bytes(range(0x80, 0xC0))
    for token, data in enumerate(table):
        if data and data[0] in continuation:
            rest = data.lstrip(continuation)
            given = len(data) - len(rest)
            for lacking, fitting in tokens.items():
                if (given < lacking and not rest) or (given == lacking and _is_text(rest)):
                    fitting.append(token)
    return {lacking: only(fitting, len(table)) for lacking, fitting in tokens.items() if fitting}


@dataclass(frozen=True)
class ThinkingLimit:
    budget: int | None
    graceful: bool
    wrap_up: str
    closers: list[list[int]]  # each from the closing marker on
    spacing: Callable[[str], str]  # what must come between a thought with this text and its closing marker
    encode: Callable[[str], list[int]]
    mask_after_close: Mask | None
    width: int
    character_ends: dict[int, Mask]


class ThoughtCloser:
    """Watches one reply's thought, and dictates its close.

    `opened` is the end of the thought that the prompt has opened, if it has.
    """

    def __init__(self, limit: ThinkingLimit, opened: str | None) -> None:
        self.limit = limit
        self.has_forced = False
        self._count = 0
        self._written = opened or ""  # enough of the thought to tell how it ends, and whether it is empty
        self._armed_at: int | None = None
        self._lacking = 0  # bytes of an open character that hold up the close
        self._begun = 0
        self._wrap_up: list[int] = []
        self._forced: list[list[int]] = []
        self._confident, self._loop, self._sentences = ConfidentRun(), Loop(), Sentences()
        if opened is not None:
            self.consider(b"", 0)

    @property
    def is_closing(self) -> bool:
        """The next token is part of the close, and not of the thought."""
        return bool(self._forced and not self._wrap_up)

    def forced(self) -> Mask | None:
        if self._forced:
            return only(self._wrap_up[:1] or {tokens[0] for tokens in self._forced}, self.limit.width)
        return self.limit.character_ends[self._lacking] if self._lacking else None

    def expected_tokens(self) -> list[int]:
        return self._wrap_up + self._forced[0] if self._forced else []

    def observe(self, token: int, text: str, confidence: float, in_thought: bool) -> None:
        if self._wrap_up:
            del self._wrap_up[0]
        elif self._forced:
            self._forced = [tokens[1:] for tokens in self._forced if tokens[0] == token and len(tokens) > 1]
        elif in_thought:
            self._count += 1
            self._written = _ending(self._written + text)
            if self.limit.graceful:
                self._sentences.observe(text)
                settled = self._confident.observe(confidence) | self._loop.observe(token)
                if settled and self._armed_at is None:
                    self._armed_at = self._count
        else:
            self._written = text[len(text.rstrip()) :]

    def consider(self, partial: bytes, unread: int) -> None:
        """Called inside a thought. `partial` is the start of a character; `unread` counts those held back."""
        held_up, self._lacking = self._lacking > 0, 0
        if self._forced or not (held_up or self._is_due()):
            return
        # A model that is part of the way through a closing tag of several tokens may finish it.
        begun, self._begun = self._begun, unread
        if self._begun > max(1, begun):
            return
        if partial and (lacking := _lacking(partial)) in self.limit.character_ends:
            self._lacking = lacking
            return
        limit, wrap_up = self.limit, "" if self.has_forced else self.limit.wrap_up
        spacing = limit.encode(limit.spacing(self._written + wrap_up))
        self._wrap_up, self._forced = limit.encode(wrap_up), [spacing + closer for closer in limit.closers]
        self.has_forced = True

    def _is_due(self) -> bool:
        budget = self.limit.budget
        if self._armed_at is None and budget is not None and self._count >= budget:
            self._armed_at = self._count
        if self._armed_at is None:
            return False
        ceiling = _LIMIT_WITHOUT_BUDGET if budget is None else _BUDGET_OVERRUN * budget
        return (
            not self.limit.graceful
            or self.has_forced
            or self._sentences.at_boundary
            or self._count >= min(self._armed_at + _LONGEST_WAIT, ceiling)
        )


def _ending(text: str) -> str:
    """Its last character that is not white space, and a little of what follows."""
    body = text.rstrip()
    return body[-1:] + text[len(body) :][-8:]


def _lacking(partial: bytes) -> int:
    return (2 if partial[0] < 0xE0 else 3 if partial[0] < 0xF0 else 4) - len(partial)


def _is_text(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
