"""Compiles grammars for a model's vocabulary, and follows a reply through them."""

import math
import threading
import time
import weakref
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ....protocol.cancellation import raise_if_cancelled
from ....protocol.errors import RequestError
from .masks import Mask, only
from .trial import Encode, TokenSource, cause_of, compiled

# Masks are computed on the engine's loop, so a slow grammar slows every stream. A reply starts with this
# much CPU time for them, and each token earns some back. With a vocabulary of 262,144, a pattern takes
# 3 ms a token on x86, and a grammar that is written letter by letter takes 17 ms.
_CREDIT_SECONDS, _SECONDS_PER_TOKEN = 0.5, 0.05
_PREFILL_SECONDS = 0.25  # enough for 100 kB of JSON
_REUSE_SECONDS = 0.1  # of masks. The lexer is then still far from its limit
_PAUSE_SECONDS = 0.05  # long enough for the engine to finish a step


@dataclass
class Lexers:
    """Copies of a matcher share its lexer, which grows with use, and fails for all of them at its limit.

    So only one request at a time uses these, and a later one only if they have had little use.
    """

    matchers: dict[str, LLMatcher]  # by source
    used_seconds: float = 0.0


@dataclass
class Grammar:
    """Alternatives are separate matchers, since in one grammar the greedy lexer would pick too early."""

    lexers: Lexers
    alternatives: list[LLMatcher]
    ends: frozenset[int]
    end_mask: Mask
    # Matches calls made inside a thought. It masks nothing, and only lets the reply end after valid ones.
    thought_calls: LLMatcher | None = None
    call_openers: frozenset[int] = frozenset()

    def start(self) -> "Matcher":
        return Matcher(self)

    def skip(self, prefill: list[int]) -> None:
        """Moves past the part of the reply that the caller wrote."""
        alive = [matcher.deep_copy() for matcher in self.alternatives]
        deadline = time.thread_time() + _PREFILL_SECONDS
        for token in prefill:  # one at a time, since llguidance holds the GIL for this
            self.lexers.used_seconds = math.inf
            raise_if_cancelled()
            alive = [matcher for matcher in alive if matcher.consume_token(token)]
            if not alive:
                raise RequestError("the assistant message to be continued does not fit the required format")
            if time.thread_time() > deadline:
                raise RequestError("the grammar is too slow for the assistant message to be continued")
        self.alternatives = alive


class Matcher:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._alive = [matcher.deep_copy() for matcher in grammar.alternatives]
        self._thought_calls: LLMatcher | None = None
        self._mask: Mask | None = None
        self._credit = _CREDIT_SECONDS

    @property
    def complete(self) -> bool:
        """Nothing more can follow."""
        return all(matcher.is_stopped() for matcher in self._alive)

    def mask(self) -> Mask:
        if self._mask is None:
            ends, began = self._grammar.end_mask, time.thread_time()
            mask = np.zeros_like(ends)
            for matcher in self._alive:
                mask |= np.frombuffer(matcher.compute_bitmask(), np.int32, len(ends))
                # A matcher that has failed allows an end token, and `consume` then reports the failure.
                if matcher.is_accepting() or matcher.is_error():
                    mask |= ends
            if self._after_thought_calls():
                mask |= ends
            self._mask = mask if mask.any() else ends
            self._charge(began)
        return self._mask

    def expected_tokens(self) -> list[int]:
        began = time.thread_time()
        tokens = self._alive[0].compute_ff_tokens() if len(self._alive) == 1 else []
        self._charge(began)
        return tokens

    def consume(self, token: int, in_thought: bool) -> None:
        self._mask = None
        tried, began = self._alive, time.thread_time()
        if token in self._grammar.ends:
            if self._after_thought_calls():
                return
            self._alive = [matcher for matcher in tried if matcher.is_accepting() and not matcher.is_error()]
        else:
            self._alive = [matcher for matcher in tried if matcher.consume_token(token)]
            self._follow_thought_calls(token, in_thought)
        self._charge(began)
        if not self._alive or self._credit < 0:
            self._grammar.lexers.used_seconds = math.inf
            too_slow = f"it takes over {_SECONDS_PER_TOKEN * 1000:g} ms for each token"
            cause = too_slow if self._alive else cause_of(tried[0])
            raise RequestError(f"the grammar cannot be followed any further: {cause}")
        self._credit = min(self._credit + _SECONDS_PER_TOKEN, _CREDIT_SECONDS)

    def _charge(self, began: float) -> None:
        seconds = time.thread_time() - began
        self._credit -= seconds
        self._grammar.lexers.used_seconds += seconds

    def _follow_thought_calls(self, token: int, in_thought: bool) -> None:
        """Matches from the thought's first call on, since every call after that one is sent to the client."""
        grammar = self._grammar
        if not self._thought_calls and in_thought and grammar.thought_calls and token in grammar.call_openers:
            self._thought_calls = grammar.thought_calls.deep_copy()
        if self._thought_calls and not self._thought_calls.is_error():
            self._thought_calls.consume_token(token)

    def _after_thought_calls(self) -> bool:
        calls = self._thought_calls
        return calls is not None and not calls.is_error() and calls.is_accepting()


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
        self._source = TokenSource(table, controls | ends, min(ends, default=0), encode)
        self._ends, self._end_mask, self._call_openers = ends, only(ends, len(table)), call_openers
        self._compiling = threading.Lock()  # one grammar at a time, since each can take 100 MB meanwhile
        # Compiling takes a millisecond for each tool, so the last grammar is kept for an agent's next turn.
        self._last, self._last_user = Lexers({}), lambda: None

    def grammar(self, sources: list[str], thought_calls: str) -> Grammar:
        """The sources must have passed a `Trial`."""
        if not self._ends:
            raise RequestError("this model declares no end token, which a grammar needs")
        wanted = [*sources, thought_calls] if thought_calls else sources
        with self._compiling:
            raise_if_cancelled()
            last = self._last
            if self._last_user() or last.used_seconds > _REUSE_SECONDS or last.matchers.keys() != {*wanted}:
                last = Lexers({source: compiled(self._tokenizer, source) for source in wanted})
            alternatives, calls = [last.matchers[each] for each in sources], last.matchers.get(thought_calls)
            grammar = Grammar(last, alternatives, self._ends, self._end_mask, calls, self._call_openers)
            self._last, self._last_user = last, weakref.ref(grammar)
        return grammar

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Indexing takes tens of megabytes, so it waits for the first grammar."""
        # Each call holds the GIL. With 262,144 tokens they take 0.4 and 0.6 s, and as one call 1 s.
        plain = LLTokenizer(TokenizerWrapper(self._source), slices=[])
        time.sleep(_PAUSE_SECONDS)
        return plain.with_slices(LLTokenizer.general_slices())
