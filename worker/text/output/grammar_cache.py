"""Has a request's grammar written and tried in a child process, compiles it, and keeps it for reuse."""

import msgspec
from msgspec.structs import replace

from ....protocol.child.process import ChildFailed, ChildProcess
from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Constraint, Generation
from ....protocol.lru_cache import LruCache
from ..steering.grammar import Compiler, Grammar, Lifetime
from ..steering.rewrite import Strength
from ..steering.schema import Unenforceable
from .constraints import MAX_SOURCE, ReplyGrammar, ReplyStart, write_grammar

# 400 required tools take 0.4 s and 60 MB. With the child's start, a refusal comes within 2 s.
_CHILD = ChildProcess(cpu_seconds=1.4, max_bytes=250_000_000)
_CACHE_BYTES = 128 << 20
_LEAST_BYTES = _CACHE_BYTES // 64  # even a small grammar counts as this, since its lexer grows with use


def needs_grammar(generation: Generation) -> bool:
    chat = generation.prompt
    if generation.constraint or not isinstance(chat, Chat):
        return generation.constraint is not None
    return chat.tool_choice != "none" and any(
        tool.strict or chat.tool_choice == "required" for tool in chat.tools
    )


class GrammarCache:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._cache: LruCache[tuple[ReplyStart, bytes], tuple[ReplyGrammar, Grammar]] = LruCache(_CACHE_BYTES)

    def get(
        self, start: ReplyStart, constraint: Constraint | None, chat: Chat
    ) -> tuple[ReplyGrammar, Grammar]:
        if constraint and len(constraint.source) > MAX_SOURCE:
            raise RequestError(f"the schema or grammar is too large: the limit is {MAX_SOURCE} characters")
        chat = replace(chat, messages=(), template_kwargs={}, date=None)
        asked = msgspec.msgpack.encode((constraint, chat))
        key = start, asked
        if found := self._cache.get(key):
            return found

        def compile_written(written: ReplyGrammar, nbytes: int) -> tuple[ReplyGrammar, Grammar]:
            lifetime = Lifetime(retire=lambda: self._cache.pop(key))
            entry = written, self._compiler.grammar(written.sources, written.thought_calls, lifetime)
            self._cache.put(key, entry, max(nbytes + len(asked), _LEAST_BYTES))
            return entry

        written = _written(start, constraint, chat, Strength.ALL)
        try:
            return compile_written(*written)
        except Unenforceable:  # the model's long tokens take more of the lexer's fuel than the trial's bytes
            return compile_written(*_written(start, constraint, chat, Strength.STRUCTURE))


def _written(
    start: ReplyStart, constraint: Constraint | None, chat: Chat, strongest: Strength
) -> tuple[ReplyGrammar, int]:
    try:
        return _CHILD.run(write_grammar, start, constraint, chat, strongest)
    except ChildFailed as error:
        raise RequestError(f"the schema or grammar is too complex: compiling it {error}") from None
