"""Works out, once per request, how its replies are read and steered."""

from ...protocol.errors import RequestError
from ...protocol.generation import Chat, Generation
from ..formats import PLAIN, Format
from ..prompt.chat import Rendered, thinking_switch
from ..prompt.encoder import Encoder
from ..prompt.vocabulary import TURN_ENDS, Vocabulary
from ..steering.constraints import ReplyGrammars, allows_parallel_calls
from ..steering.grammar import Compiler
from ..steering.masks import without
from ..steering.thinking import EFFORT_BUDGETS, ThinkingLimit, TokenTables
from .cursor import SPACE, Markers
from .reply import ReplyPlan
from .router import Expectation, Opening

MAX_WRAP_UP = 2000


class Planner:
    def __init__(
        self, vocabulary: Vocabulary, encoder: Encoder, format: Format, declared_ends: frozenset[int]
    ) -> None:
        self._vocabulary, self._encoder, self._format = vocabulary, encoder, format
        self._markers = Markers(format.markers, vocabulary)
        self._marker_tokens = {name: vocabulary.controls[name] for name in self._markers.symbols}
        ends = vocabulary.ids({*TURN_ENDS, *format.ends}) | declared_ends
        self._ends = frozenset(
            end for end in ends if 0 <= end < vocabulary.width and end not in self._markers.by_token
        )
        self._call_openers = vocabulary.ids(
            [format.calls.opener] if format.calls and not format.calls.bare else []
        )
        self._compiler = Compiler(vocabulary, self._ends, encoder.exact)
        self._tables = TokenTables(vocabulary)

    @property
    def can_forbid_calls(self) -> bool:
        return bool(self._call_openers)

    def completion(self, generation: Generation) -> ReplyPlan:
        """All that follows a raw prompt is content."""
        grammar, padding = None, ""
        if generation.constraint:
            source, padding = ReplyGrammars(PLAIN, {}, Opening.ANSWER).answer(
                generation.constraint, self._compiler
            )
            grammar = self._compiler.grammar([source], [])
        expectation = Expectation(constrained=bool(grammar), padding=padding, stops=generation.stop)
        return ReplyPlan(
            self._vocabulary, PLAIN, Markers((), self._vocabulary), self._ends, expectation, grammar=grammar
        )

    def chat(
        self, generation: Generation, chat: Chat, rendered: Rendered, has_effort_levels: bool
    ) -> ReplyPlan:
        tools = {tool.name: tool.parameters for tool in chat.tools if chat.tool_choice != "none"}
        grammars = ReplyGrammars(self._format, self._marker_tokens, rendered.opening)
        sources, padding = [], ""
        if generation.constraint and chat.tool_choice != "required":
            source, padding = grammars.answer(generation.constraint, self._compiler)
            sources.append(source)
        constrained = bool(sources)
        if tools and (source := grammars.calls(chat, beside_answer=constrained)):
            sources.append(source)
        if chat.tool_choice == "required":
            constrained, padding = True, SPACE
        written = self._encoder.exact(rendered.prefill.encode()) if sources else []
        grammar = self._compiler.grammar(sources, written) if sources else None
        if grammar and tools and self._call_openers and self._format.may_think(rendered.opening):
            source = grammars.calls(chat, beside_answer=bool(generation.constraint), in_thought=True)
            assert source
            grammar = self._compiler.with_thought_calls(grammar, source, self._call_openers)

        forbidden = self._call_openers if chat.tools and not tools else frozenset()
        starts_text = rendered.opening is not Opening.ANSWER and not constrained
        return ReplyPlan(
            self._vocabulary,
            self._format,
            self._markers,
            self._ends,
            Expectation(
                rendered.opening,
                tools,
                allows_parallel_calls(chat),
                constrained,
                "" if rendered.prefill.strip() else padding,
                generation.stop,
            ),
            strips_first_space=self._vocabulary.strips_first_space and starts_text,
            usual_mask=without(forbidden, self._vocabulary.width),
            limit=self._limit(generation, chat, has_effort_levels, bool(tools), bool(grammar), forbidden),
            grammar=grammar,
        )

    def _limit(
        self,
        generation: Generation,
        chat: Chat,
        has_effort_levels: bool,
        may_call: bool,
        has_grammar: bool,
        forbidden: frozenset[int],
    ) -> ThinkingLimit | None:
        thinking, tags = generation.thinking, self._format.thought
        budget, graceful, wrap_up = thinking.budget, bool(thinking.steering), thinking.wrap_up or ""
        if thinking_switch(chat, thinking) is False:
            # Not every template has a switch, and not every model heeds it.
            budget, graceful, wrap_up = 0, False, ""
        elif budget is None and thinking.effort and not has_effort_levels:
            budget = EFFORT_BUDGETS.get(thinking.effort)
        if not tags or (budget is None and not graceful):
            return None
        if len(wrap_up) > MAX_WRAP_UP:
            raise RequestError(f"the wrap-up phrase is too long: the limit is {MAX_WRAP_UP} characters")
        width = self._vocabulary.width
        return ThinkingLimit(
            budget,
            graceful,
            self._encoder.exact(wrap_up.partition(tags.close)[0].encode()),
            [self._tokens(parts) for parts in self._format.closers(may_call, has_grammar)],
            without(forbidden | self._vocabulary.ids(self._format.reopeners()), width),
            width,
            self._tables.character_ends,
            self._tables.sentence_ends if graceful else b"",
        )

    def _tokens(self, parts: tuple[str, ...]) -> list[int]:
        tokens: list[int] = []
        for part in parts:
            tokens += (
                [self._marker_tokens[part]]
                if part in self._marker_tokens
                else self._encoder.exact(part.encode())
            )
        return tokens
