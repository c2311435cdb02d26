"""Runs a chat template as transformers does, in a sandbox."""

import io
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from datetime import datetime
from itertools import groupby, islice
from math import inf
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace, missing

from ....protocol.cancellation import raise_if_cancelled
from ....protocol.errors import RequestError
from .escape import BREAK
from .loops import shorten_loops, unsearched

# CPU time, so a busy Mac refuses nothing more. Some templates search all messages for each tool result:
# Cohere's, the slowest known, takes 0.5 ms a message at 1,600 messages, and 3.4 ms at the limit of 10,000.
_RENDER_SECONDS, _SECONDS_PER_MESSAGE = 1.5, 0.01
# Gemma 4's searches a message's calls for each of their results, so one turn can take minutes. A conversation
# with a longer turn than this, in messages or calls, gets a fixed time, however many messages it has.
_LONGEST_TURN, _LONG_TURN_SECONDS = 64, 1.0
_SLOW_SECONDS = 0.5  # known templates that take linear time need less for 10,000 messages
_STRINGS_PER_PART = 32  # reading the clock after each string would make rendering a quarter slower

# Gets the text so far, and may raise to end the rendering. Returns whether it must see more of the text.
WhenSlow = Callable[[str], bool]

_DICT_ATTRIBUTES = frozenset(dir(dict))
# The sandbox allows all of these as they are. It wraps only a string's two ways to format.
_PLAIN_ATTRIBUTES = {
    kind: {name for name in dir(kind) if not name.startswith(("_", "format"))}
    for kind in (dict, list, str, LoopContext)
}


class Template:
    def __init__(self, source: str, named_tokens: dict[str, Any]) -> None:
        self.source = source
        try:
            tree = _SANDBOX.parse(source)
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            shorten_loops(tree)
            _add_time_checks(tree)
            tree.set_environment(_SANDBOX)
            self._template = _SANDBOX.from_string(tree, globals=named_tokens)
        except TemplateError as error:
            raise ValueError(f"the chat template is not valid Jinja: {error}") from error

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        date: float | None = None,
        when_slow: WhenSlow | None = None,
    ) -> str:
        began = time.thread_time()
        now = datetime.now() if date is None else datetime.fromtimestamp(date)
        seconds = _RENDER_SECONDS + _SECONDS_PER_MESSAGE * len(messages)
        if _has_long_turn(messages):
            seconds, when_slow = _LONG_TURN_SECONDS, None  # `when_slow` needs short turns to cut at
        context = {
            "documents": None,
            **(variables or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": now.strftime,
            "_searched": {},
            "_deadline": began + seconds,
        }
        written, slow_at = io.StringIO(), began + _SLOW_SECONDS
        for part in self._parts(context, seconds):
            written.write(part)
            if when_slow and time.thread_time() > slow_at:
                slow_at = time.thread_time() + _SLOW_SECONDS / 5 if when_slow(written.getvalue()) else inf
        return written.getvalue()

    def _parts(self, context: dict[str, Any], seconds: float) -> Iterator[str]:
        try:
            strings = self._template.generate(context)
            while part := list(islice(strings, _STRINGS_PER_PART)):
                yield "".join(part)
        except CancelledError:
            raise
        except TimeoutError:
            raise RequestError(
                f"the model's chat template takes more than {seconds:.1f} s: "
                "the conversation has too many messages or tool calls, in all or in one turn"
            ) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"the model's chat template cannot render this conversation: {error}"
            ) from error


def _has_long_turn(messages: list[dict[str, Any]]) -> bool:
    turns = groupby(messages, key=lambda message: message.get("role") == "assistant")
    sizes = (sum(len(message.get("tool_calls") or ()) or 1 for message in turn) for _, turn in turns)
    return any(size > _LONGEST_TURN for size in sizes)


def _add_time_checks(tree: nodes.Template) -> None:
    """Loops and macros are a template's only ways to run long. An innermost loop needs no check."""
    loops = list(tree.find_all(nodes.For))
    innermost = {
        id(inner) for loop in loops for inner in loop.find_all(nodes.For) if not inner.find(nodes.For)
    }
    for node in [*loops, *tree.find_all(nodes.Macro)]:
        if id(node) not in innermost:
            check = nodes.Filter(nodes.Const(None), "check_time", [], [], None, None)
            node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))


@pass_context
def _check_time(context: Context, _value: None = None) -> None:
    raise_if_cancelled()
    if time.thread_time() > context["_deadline"]:
        raise TimeoutError


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(SandboxedEnvironment):
    """A template may change lists and dicts, as Kimi's does: each render gets its own copies."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Reading plain data is most of what a template does, and needs none of the slow safety checks.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _PLAIN_ATTRIBUTES.get(type(obj), ()):
            return getattr(obj, attribute)
        is_variable = type(obj) is Namespace and attribute[0] != "_"
        if is_variable and (value := getattr(obj, attribute, missing)) is not missing:
            return value
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


@pass_context
def _to_json(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        text = encoder.encode(value)
    else:  # time and length then grow with the values' number times their depth
        written = io.StringIO()
        for piece in encoder.iterencode(value):
            _check_time(context)
            written.write(piece)
        text = written.getvalue()
    return text.replace(json.dumps(BREAK)[1:-1], BREAK) if ensure_ascii else text


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.filters["unsearched"] = unsearched
_SANDBOX.filters["check_time"] = _check_time
_SANDBOX.globals["raise_exception"] = _raise_exception
