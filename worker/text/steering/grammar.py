"""Compiles grammars for a model's vocabulary, and follows a reply through them.

A grammar of 250 tools takes 0.3 s and 30 MB to compile, so the requests that have the same one share it.
Copies of an llguidance matcher also share its lexer, which grows with use, and fails for all of them at its
limit. The grammar is then compiled again, and each reply replays its tokens. That leaves out what earlier
masks added to the lexer, which is most of it. Only a reply that fails a new lexer at once is ended.
"""

import copy
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ....protocol.cancellation import raise_if_cancelled
from ....protocol.errors import RequestError
from ....protocol.heap import release_soon
from .masks import Mask, only
from .schema import Unenforceable
from .trial import LEXER_STATES, Encode, TokenSource, cause_of, compiled

T = TypeVar("T")

# Masks are computed on the engine's loop, so a slow grammar slows every stream. A request starts with this
# much CPU time for them, and each token earns some back. With a vocabulary of 262,144, a pattern takes
# 3 ms a token on x86, and a grammar that is written letter by letter takes 17 ms.
_CREDIT_SECONDS, _SECONDS_PER_TOKEN = 0.4, 0.05
_PREFILL_SECONDS = 0.25  # enough for 100 kB of JSON
# A grammar can fill a lexer in one step, which takes 0.4 s, and then does so for every reply that follows it.
# Short replies are therefore replayed on a lexer that is quick to fill, and still ample for their text.
_SHORT_REPLY_TOKENS, _SMALL_LEXER_STATES = 1000, 30_000
_PAUSE_SECONDS = 0.05  # long enough for the engine to finish a step
# Sets of tokens that a mask can allow at once: the text of a JSON string. llguidance's own list has two more,
# which hold the GIL 0.35 s longer and save about 2 ms a token within 30 characters of a `maxLength`.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,30}', r'[^"\\\x00-\x1F\x7F]+']


class Compiler:
    """`table` has the bytes of each token that the model can write."""

    def __init__(
        self,
        table: list[bytes],
        controls: frozenset[int],
        ends: frozenset[int],
        call_openers: frozenset[int],
        encode: Encode,
    ) -> None:
        self.ends, self.end_mask, self.call_openers = ends, only(ends, len(table)), call_openers
        self._source = TokenSource(table, controls | ends, min(ends, default=0), encode)
        self._compiling = threading.Lock()  # one grammar at a time, since each can take 100 MB meanwhile
        self._in_use: WeakValueDictionary[tuple[str, ...], _Compiled] = WeakValueDictionary()
        self._last: _Compiled | None = None  # stays in use, for an agent's next turn

    def grammar(self, sources: list[str], thought_calls: str) -> "Grammar":
        """The sources must have passed a `Trial`."""
        if not self.ends:
            raise RequestError("this model declares no end token, which a grammar needs")
        key = (*sources, thought_calls)
        with self._compiling:
            raise_if_cancelled()
            shared = self._in_use.get(key) or _Compiled(self._tokenizer, sources, thought_calls)
            self._last = self._in_use[key] = shared
            return Grammar(self, shared)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Indexing takes tens of megabytes, so it waits for the first grammar."""
        # Each call holds the GIL. With 250,000 tokens they take 0.5 s each.
        plain = LLTokenizer(TokenizerWrapper(self._source), slices=[])
        time.sleep(_PAUSE_SECONDS)
        return plain.with_slices(_SLICES)


@dataclass(frozen=True)
class _Alternatives:
    matchers: list[LLMatcher]  # separate, since in one grammar the greedy lexer would pick too early
    lexer_states: int


class _Compiled:
    def __init__(self, tokenizer: LLTokenizer, sources: list[str], thought_calls: str) -> None:
        self._tokenizer, self._sources, self._calls_source = tokenizer, sources, thought_calls
        self._current: _Alternatives | None = None

    @cached_property
    def thought_calls(self) -> LLMatcher | None:
        """Matches calls made inside a thought, which few replies have, so that one may end after them."""
        return compiled(self._tokenizer, self._calls_source) if self._calls_source else None

    def alternatives(self, lexer_states: int) -> tuple[_Alternatives, bool]:
        """Their lexers may have at least that many states. Also returns whether they are new."""
        if (current := self._current) and current.lexer_states >= lexer_states:
            return current, False
        try:
            matchers = [compiled(self._tokenizer, source, lexer_states) for source in self._sources]
        except Unenforceable:
            if lexer_states == LEXER_STATES:
                raise
            return self.alternatives(LEXER_STATES)  # the first mask alone fills a small lexer
        self._current = current = _Alternatives(matchers, lexer_states)
        return current, True

    def discard(self, failed: _Alternatives) -> None:
        if self._current is failed:
            self._current = None


@dataclass
class _Credit:
    """A request's choices share it, since a step computes all their masks. Once spent, it stays so."""

    seconds: float

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.seconds -= time.thread_time() - began


class Grammar:
    """A grammar, and how far a reply has come in it."""

    def __init__(self, compiler: Compiler, shared: _Compiled) -> None:
        self._compiler, self._shared = compiler, shared
        self._tokens: list[int] = []
        self._thought_calls: LLMatcher | None = None
        self._mask: Mask | None = None
        self._credit = _Credit(_CREDIT_SECONDS)
        self._cause = ""  # why the last alternative was dropped
        self._rewind(LEXER_STATES)

    def start(self) -> "Grammar":
        """A copy, for one of the request's choices."""
        choice = copy.copy(self)
        choice._tokens = self._tokens[:]
        choice._alive = [matcher.deep_copy() for matcher in self._alive]
        return choice

    def skip(self, prefill: list[int]) -> None:
        """Moves past the part of the reply that the caller wrote."""
        self._credit.seconds = _PREFILL_SECONDS
        for token in prefill:  # one at a time, since llguidance holds the GIL for this
            raise_if_cancelled()
            self._advance(token)
            if not self._alive:
                raise RequestError("the assistant message to be continued does not fit the required format")
            if self._credit.seconds < 0:
                raise RequestError("the grammar is too slow for the assistant message to be continued")
        self._credit.seconds = _CREDIT_SECONDS

    @property
    def complete(self) -> bool:
        """Nothing more can follow."""
        return all(matcher.is_stopped() for matcher in self._alive)

    def mask(self) -> Mask:
        """A grammar that has failed allows an end token, and `consume` then reports the failure."""
        ends = self._compiler.end_mask
        if self._mask is None and self._credit.seconds >= 0:
            mask = np.zeros_like(ends)
            for allowed in self._each(LLMatcher.compute_bitmask):
                mask |= np.frombuffer(allowed, np.int32, len(ends))
            if self._may_end():
                mask |= ends
            self._mask = mask if mask.any() else ends
        return ends if self._mask is None else self._mask

    def expected_tokens(self) -> list[int]:
        return next(iter(self._each(LLMatcher.compute_ff_tokens)), []) if len(self._alive) == 1 else []

    def consume(self, token: int, in_thought: bool) -> None:
        self._mask = None
        if token not in self._compiler.ends:
            self._advance(token)
            self._follow_thought_calls(token, in_thought)
        elif not self._may_end():
            self._alive = []
        if not self._alive or self._credit.seconds < 0:
            self._shared.discard(self._origins)  # its lexer may have grown to 100 MB
            release_soon()
            too_slow = (
                f"it takes over {_SECONDS_PER_TOKEN * 1000:g} ms for each token, "
                f"or {_CREDIT_SECONDS:g} s for one token of all `n` choices"
            )
            raise RequestError(f"the grammar cannot be followed any further: {self._cause or too_slow}")
        self._credit.seconds = min(self._credit.seconds + _SECONDS_PER_TOKEN, _CREDIT_SECONDS)

    def _advance(self, token: int) -> None:
        self._each(lambda matcher: matcher.consume_token(token))
        self._tokens.append(token)

    def _each(self, step: Callable[[LLMatcher], T]) -> list[T]:
        """Takes a step in each alternative, and drops those that fail."""
        with self._credit.spending():
            results = {matcher: step(matcher) for matcher in self._alive}
        is_new = False
        while self._lexer_failed():
            self._shared.discard(self._origins)
            if is_new or self._credit.seconds < 0:
                break
            # The compiling is not charged, since a large grammar would spend the whole credit on it.
            is_short = len(self._tokens) < _SHORT_REPLY_TOKENS
            is_new = self._rewind(_SMALL_LEXER_STATES if is_short else LEXER_STATES)
            with self._credit.spending():
                if self._replay():
                    results = {matcher: step(matcher) for matcher in self._alive}
        self._alive = [matcher for matcher in results if not matcher.is_error()]
        if results and not self._alive:
            self._cause = cause_of(next(iter(results)))
        return [results[matcher] for matcher in self._alive]

    def _lexer_failed(self) -> bool:
        return any(matcher.get_error().startswith("lexer error") for matcher in self._alive)

    def _rewind(self, lexer_states: int) -> bool:
        """Returns whether the lexers are new."""
        self._origins, is_new = self._shared.alternatives(lexer_states)
        self._alive = [matcher.deep_copy() for matcher in self._origins.matchers]
        return is_new

    def _replay(self) -> bool:
        """False if the credit runs out first, which ends the reply."""
        deadline = time.thread_time() + self._credit.seconds
        for token in self._tokens:
            if time.thread_time() > deadline:
                return False
            for matcher in self._alive:
                matcher.consume_token(token)
        for matcher in self._alive:
            matcher.compute_bitmask()  # this can break the lexer with no error until the next step
        return True

    def _follow_thought_calls(self, token: int, in_thought: bool) -> None:
        """Matches from the thought's first call on, since every call after that one is sent to the client."""
        if not self._thought_calls and in_thought and token in self._compiler.call_openers:
            self._thought_calls = self._shared.thought_calls and self._shared.thought_calls.deep_copy()
        if self._thought_calls:
            with self._credit.spending():
                self._thought_calls.consume_token(token)

    def _may_end(self) -> bool:
        calls = [self._thought_calls] if self._thought_calls else []
        return any(matcher.is_accepting() for matcher in [*self._alive, *calls])
