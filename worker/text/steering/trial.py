"""Compiles a grammar under llguidance's limits, and tries it out in a process that can be killed.

llguidance checks its limits only between pieces of work, and one piece can take gigabytes or overflow the
stack. So a worker compiles only a grammar that has passed a trial in a child process.
"""

import random
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ....protocol.errors import RequestError
from .schema import Unenforceable

# "Fuel" counts the nodes of regular expressions that the lexer builds, and an item is an Earley parser's.
_limits = partial(
    LLParserLimits,
    initial_lexer_fuel=1_000_000,  # to compile: about 100 MB
    max_grammar_size=500_000,  # symbols in all rules
    step_lexer_fuel=1_000_000,  # for one mask
    step_max_items=2_000_000,  # for one mask. An object with 1,000 optional properties needs this
    max_items_in_row=20_000,  # after one lexeme, for the same object
    verbose_errors=False,
)
LEXER_STATES = 250_000  # for all the replies that share a compiled grammar
_OVER_A_LIMIT = ("lexer error", "lexer precomputation", "parser error")  # how those messages start
_STACK_BYTES = 4 << 20  # half of the smallest stack in a worker, so what passes here has room there
_WALKS, _WALK_BYTES = 4, 48

Encode = Callable[[bytes], list[int]]


class TokenSource:
    """A vocabulary as llguidance reads it. A token that starts with 0xFF is never taken for text."""

    bos_token_id = None

    def __init__(self, table: list[bytes], not_text: Collection[int], end: int, encode: Encode) -> None:
        self._table, self._not_text, self._encode = table, not_text, encode
        self.eos_token_id = end

    @property
    def tokens(self) -> list[bytes]:
        return [b"\xff" + data if token in self._not_text else data for token, data in enumerate(self._table)]

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)


def compiled(tokenizer: LLTokenizer, source: str, lexer_states: int = LEXER_STATES) -> LLMatcher:
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=_limits(max_lexer_states=lexer_states))
    matcher.compute_bitmask()  # some faults show only here
    if matcher.is_error():
        cause = cause_of(matcher)
        # A definition that matches nothing may still be optional.
        error = RequestError if "Unsatisfiable" in cause and "/$defs/" not in cause else Unenforceable
        raise error(f"the schema or grammar cannot be enforced: {cause}")
    return matcher


def cause_of(matcher: LLMatcher) -> str:
    """llguidance's message, less the lines that quote the whole grammar."""
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    kept = [line for line in lines if line.strip("^") and not line.partition(" |")[0].isdigit()]
    cause = " ".join(kept).rpartition("failed to compile JSON schema: ")[2][:500]
    if cause.startswith(_OVER_A_LIMIT):
        return f"it is too complex ({cause.partition(';')[0].removesuffix(' <non-verbose/>')})"
    if "Failed to generate regex for" in cause:
        return f"a 'minimum' or 'maximum' is out of range: {cause}"
    about_pattern = "regex" in cause and "Unknown format" not in cause
    return f"a regular expression or 'pattern' is not supported: {cause}" if about_pattern else cause


class Trial:
    """Stands a vocabulary of single bytes in for the model's, which takes up to a second to index."""

    def __init__(self, marker_ids: Collection[int]) -> None:
        self._marker_ids = frozenset(marker_ids)
        self._tokenizer, self._byte_ids = _byte_vocabulary(self._marker_ids)
        self._matchers: dict[str, LLMatcher] = {}

    def check(self, source: str) -> None:
        if source not in self._matchers:
            threading.stack_size(_STACK_BYTES)
            with ThreadPoolExecutor(1) as thread:
                self._matchers[source] = thread.submit(self._walked, source).result()

    def can_start_with(self, source: str, character: str) -> bool:
        self.check(source)
        return self._matchers[source].validate_tokens([self._byte_ids[ord(character)]]) == 1

    def _walked(self, source: str) -> LLMatcher:
        """The lexer is built as a reply goes, so a few short random replies find costs past the start."""
        start, chance = compiled(self._tokenizer, source), random.Random(0)
        tokens = [*self._byte_ids[:128], *self._marker_ids]
        for _ in range(_WALKS):
            matcher = start.deep_copy()
            for _ in range(_WALK_BYTES):
                mask = matcher.compute_bitmask()
                allowed = [token for token in tokens if mask[token >> 3] >> (token & 7) & 1]
                if not allowed:
                    break
                matcher.consume_token(chance.choice(allowed))
            if matcher.get_error().startswith(_OVER_A_LIMIT):
                raise Unenforceable(f"the schema or grammar cannot be enforced: {cause_of(matcher)}")
        return start


@cache
def _byte_vocabulary(marker_ids: frozenset[int]) -> tuple[LLTokenizer, list[int]]:
    """Also returns the id of each byte. Markers keep their ids, because a grammar names them by id."""
    *byte_ids, end = [token for token in range(256 + len(marker_ids)) if token not in marker_ids][:256]
    table = [b""] * (max([end, *marker_ids]) + 1)
    for byte, token in enumerate(byte_ids):
        table[token] = bytes([byte])
    for token in (end, *marker_ids):
        table[token] = b"<%d>" % token
    source = TokenSource(table, {end, *marker_ids}, end, lambda data: [byte_ids[byte] for byte in data])
    return LLTokenizer(TokenizerWrapper(source), slices=[]), byte_ids
