"""Has a request's grammar written and tried in a child process, keeps its text, and compiles it."""

import threading
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from ....protocol.child.process import ChildFailed, ChildProcess
from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Constraint, Generation
from ....protocol.lru_cache import LruCache
from ..steering.grammar import Compiler, Grammar
from ..steering.rewrite import Strength
from ..steering.schema import Unenforceable
from .constraints import MAX_SOURCE, ReplyGrammar, ReplyStart, write_grammar

# 400 required tools take 0.4 s and 60 MB. With the child's start, a refusal comes within 2 s.
_CHILD = ChildProcess(cpu_seconds=1.4, max_bytes=250_000_000)
_CACHE_BYTES = 8 << 20  # of text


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
        self._written: LruCache[tuple[ReplyStart, bytes], ReplyGrammar] = LruCache(_CACHE_BYTES)
        self._locks: WeakValueDictionary[bytes, threading.Lock] = WeakValueDictionary()

    def get(
        self, start: ReplyStart, constraint: Constraint | None, chat: Chat
    ) -> tuple[ReplyGrammar, Grammar]:
        if constraint and len(constraint.source) > MAX_SOURCE:
            raise RequestError(f"the schema or grammar is too large: the limit is {MAX_SOURCE} characters")
        chat = replace(chat, messages=(), template_kwargs={}, date=None)
        asked = msgspec.msgpack.encode((constraint, chat))
        # Of several requests with one grammar, the first writes it and the others find it cached.
        with self._locks.setdefault(asked, threading.Lock()):
            written = self._written.get((start, asked)) or _write(start, constraint, chat, Strength.ALL)
            try:
                grammar = self._compiler.grammar(written.sources, written.thought_calls)
            except Unenforceable:  # the model's long tokens take more lexer fuel than the trial's bytes
                written = _write(start, constraint, chat, Strength.STRUCTURE)
                grammar = self._compiler.grammar(written.sources, written.thought_calls)
            self._written.put((start, asked), written, len(asked) + sum(map(len, written.sources)))
        return written, grammar


def _write(start: ReplyStart, constraint: Constraint | None, chat: Chat, strongest: Strength) -> ReplyGrammar:
    try:
        return _CHILD.run(write_grammar, start, constraint, chat, strongest)
    except ChildFailed as error:
        raise RequestError(f"the schema or grammar is too complex: compiling it {error}") from None
