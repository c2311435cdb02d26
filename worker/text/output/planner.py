"""Works out, once per request, how its replies are read and steered."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Generation, Infill, Thinking
from ..formats.calls import Toolset
from ..formats.format import Format, Opening, ThoughtMarkers
from ..formats.markers import Markers
from ..prompt.chat import Rendered
from ..prompt.encoder import PromptEncoder
from ..prompt.escape import any_of
from ..prompt.infill import INFILL_MARKERS
from ..prompt.vocabulary import TURN_ENDS, Vocabulary
from ..steering.grammar import Compiler
from ..steering.lark import SPACE
from ..steering.masks import without
from ..steering.thinking import ThinkingLimit, character_ends
from .constraints import ReplyStart, allows_parallel_calls
from .grammar_cache import GrammarCache, needs_grammar
from .reply import ReplyPlan
from .router import Expectation

MAX_WRAP_UP = 2000

_RAW_START = ReplyStart(Format(), {}, Opening.ANSWER)
_USUAL_THOUGHT = ThoughtMarkers("<think>", "</think>")


class Planner:
    def __init__(
        self, vocabulary: Vocabulary, encoder: PromptEncoder, format: Format, declared_ends: frozenset[int]
    ) -> None:
        self._vocabulary, self._encoder = vocabulary, encoder
        controls = {name: token for name, token in vocabulary.controls.items() if token < vocabulary.width}
        self._control = re.compile(f"({any_of(controls)})")
        # Some models think though their template shows no sign of it. Their vocabulary or profile tells.
        thinking_format = format if format.thought else replace(format, thought=_USUAL_THOUGHT)
        has_tokens = {_USUAL_THOUGHT.open, _USUAL_THOUGHT.close} <= controls.keys()
        self._format = format = thinking_format if has_tokens else format
        self._marker_tokens = {name: controls[name] for name in self._controls_in(*format.texts)}
        self._markers = Markers(self._marker_tokens | controls, vocabulary.hidden)

        declared = {end for end in declared_ends if 0 <= end < vocabulary.width}
        self._ends = (vocabulary.ids({*TURN_ENDS, *format.ends}) | declared) - {*self._marker_tokens.values()}
        self._chat_ends = self._ends | vocabulary.ids(format.starts)
        opener = format.calls.opener if format.calls and not format.calls.bare else ""
        self._call_openers = self._own_token(opener, format.message_texts)
        self.can_forbid_calls = bool(self._call_openers)
        table = vocabulary.bytes[: vocabulary.width]
        self._grammars = GrammarCache(
            Compiler(table, vocabulary.control_ids, self._ends, self._call_openers, encoder.exact)
        )
        self._chat_starts = {
            (thinks, opening): ReplyStart(each, self._marker_tokens, opening, self.can_forbid_calls)
            for thinks, each in ((False, format), (True, thinking_format))
            for opening in Opening
        }
        self._character_ends = cache(lambda: character_ends(table))  # only a limit on thinking needs them

    def completion(self, generation: Generation) -> ReplyPlan:
        """All that follows a raw prompt is content, control tokens too."""
        plan = self.plan(generation, Chat(()), Rendered("", Opening.ANSWER))
        # A model that has filled a gap may go on to the next file or gap, instead of writing its end token.
        gap_ends = self._vocabulary.ids(INFILL_MARKERS if isinstance(generation.prompt, Infill) else ())
        return replace(plan, markers=Markers({}), ends=self._ends | gap_ends)

    def plan(
        self, generation: Generation, chat: Chat, rendered: Rendered, budget: int | None = None
    ) -> ReplyPlan:
        """`budget` is the most tokens that a thought may have."""
        tools = {tool.name: tool.parameters for tool in chat.tools if chat.tool_choice != "none"}
        required = chat.tool_choice == "required"
        start = self._chat_starts[generation.thinks, rendered.opening] if chat.messages else _RAW_START
        answer = calls = grammar = None
        if needs_grammar(generation):
            written, grammar = self._grammars.get(start, generation.constraint, chat)
            answer, calls = written.answer, written.calls
            grammar.skip(self._encoder.exact(rendered.prefill.encode()))

        constrained = required or answer is not None
        padding = SPACE if required else answer.padding if answer else ""
        enforced = {name for name, schema in calls.schemas.items() if schema is not None} if calls else ()
        forbidden = self._call_openers if chat.tools and not tools else frozenset()
        starts_text = rendered.opening is not Opening.ANSWER and not constrained
        thought = start.format.thought if rendered.opening is Opening.THOUGHT else None
        opened = rendered.text[-256:].rpartition(thought.open.strip())[2] if thought else None
        return ReplyPlan(
            self._vocabulary,
            start.format,
            self._markers,
            self._chat_ends,
            Expectation(
                rendered.opening,
                Toolset(tools, enforced, calls.checked if calls else {}),
                parallel_calls=allows_parallel_calls(chat),
                constrained=constrained,
                padding="" if rendered.prefill.strip() else padding,
                stops=generation.stop,
                checked_answer=answer.checked if answer else None,
                prefill=rendered.prefill,
                min_indent=generation.prompt.min_indent if isinstance(generation.prompt, Infill) else 0,
            ),
            generation.sampling,
            needs_call=required,
            strips_first_space=self._vocabulary.strips_first_space and starts_text,
            usual_mask=without(forbidden, self._vocabulary.width),
            limit=self._limit(start.format, generation.thinking, budget, [*tools], bool(grammar), forbidden),
            opened_thought=opened,
            grammar=grammar,
        )

    def _limit(
        self,
        format: Format,
        thinking: Thinking,
        budget: int | None,
        tools: list[str],
        has_grammar: bool,
        forbidden: frozenset[int],
    ) -> ThinkingLimit | None:
        is_off = thinking.enabled is False
        graceful, wrap_up = bool(thinking.steering) and not is_off, "" if is_off else thinking.wrap_up or ""
        if not format.thought or (budget is None and not graceful):
            return None
        if len(wrap_up) > MAX_WRAP_UP:
            raise RequestError(f"the wrap-up phrase is too long: the limit is {MAX_WRAP_UP} characters")
        width = self._vocabulary.width
        others = [text for text in format.texts if text != format.thought.open]
        return ThinkingLimit(
            budget,
            graceful,
            wrap_up.partition(format.thought.close.strip())[0],
            [self._tokens(closer) for closer in format.closers(tools, has_grammar)],
            format.close_spacing,
            lambda text: self._encoder.exact(text.encode()),
            without(forbidden | self._own_token(format.thought.open, others), width),
            width,
            self._character_ends(),
        )

    def _controls_in(self, *texts: str) -> list[str]:
        return [name for text in texts for name in self._control.findall(text)]

    def _own_token(self, marker: str, others: Sequence[str]) -> frozenset[int]:
        """The marker's first token that the other texts lack: a mask on it forbids just this marker."""
        shared = self._controls_in(*others)
        return self._vocabulary.ids([name for name in self._controls_in(marker) if name not in shared][:1])

    def _tokens(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in self._control.split(text):
            marker = self._marker_tokens.get(part)
            tokens += self._encoder.exact(part.encode()) if marker is None else [marker]
        return tokens
