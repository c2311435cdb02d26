"""One choice of one request: reads its tokens, and says which may come next.

A reply is a function of the tokens and confidences pushed into it, so a replay rebuilds it.
"""

from codecs import getincrementaldecoder
from dataclasses import dataclass
from functools import cached_property

from ....protocol.errors import RequestError
from ....protocol.events import Channel, FinishReason, Piece
from ....protocol.generation import Sampling
from ..formats.cursor import Ended
from ..formats.format import Format
from ..formats.harmony import ChannelFormat
from ..formats.markers import Markers
from ..prompt.vocabulary import Vocabulary
from ..steering.grammar import Grammar
from ..steering.masks import Mask, without
from ..steering.thinking import ThinkingLimit, ThoughtCloser
from .channel_reader import ChannelReader
from .reader import Reader
from .router import EndOfReply, Expectation, Router


@dataclass(frozen=True)
class ReplyPlan:
    """What the choices of a request share."""

    vocabulary: Vocabulary
    format: Format
    markers: Markers
    ends: frozenset[int]
    expectation: Expectation
    sampling: Sampling
    needs_call: bool = False
    strips_first_space: bool = False
    usual_mask: Mask | None = None
    limit: ThinkingLimit | None = None
    opened_thought: str | None = None  # the end of the thought that the prompt has opened
    grammar: Grammar | None = None

    @cached_property
    def all_but_ends(self) -> Mask | None:
        return without(self.ends, self.vocabulary.width)


class Reply:
    def __init__(self, plan: ReplyPlan) -> None:
        self.finish: FinishReason | None = None
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self.channel: Channel | None = None
        self.wants_confidence = plan.limit is not None and plan.limit.graceful

        self._plan = plan
        self._length = 0
        self._bytes, self._symbols = plan.vocabulary.bytes, plan.markers.by_id
        self._decoder = getincrementaldecoder("utf-8")(errors="replace")
        self._strips_space = plan.strips_first_space
        self._maybe_close = 0  # the last tokens, if they may be the start of a closing tag spelt as text
        self._router = router = Router(plan.markers, plan.expectation)
        format = plan.format
        reader = (
            ChannelReader(router, format) if isinstance(format, ChannelFormat) else Reader(router, format)
        )
        self._parser = reader.read()
        next(self._parser)
        self._matcher = plan.grammar.start() if plan.grammar else None
        self._closer = ThoughtCloser(plan.limit, plan.opened_thought) if plan.limit else None

    def allowed(self) -> Mask | None:
        """The tokens that may come next, a bit each. None allows any. The caller must not change it."""
        mask, plan = self._steered(), self._plan
        may_end = self._length >= plan.sampling.min_tokens and not plan.sampling.ignore_eos
        if may_end or plan.all_but_ends is None:
            return mask
        if mask is None:
            return plan.all_but_ends
        both = mask & plan.all_but_ends
        return both if both.any() else mask  # a grammar that is complete must end

    def _steered(self) -> Mask | None:
        closer = self._closer
        if closer and (forced := closer.forced()) is not None:
            both = forced & self._matcher.mask() if self._matcher else forced
            return both if both.any() else forced
        if self._matcher:
            return self._matcher.mask()
        if closer and closer.has_forced:
            return closer.limit.mask_after_close
        return self._plan.usual_mask

    def expected_tokens(self) -> list[int]:
        """What is all but certain to come next, for use as drafts."""
        if self._closer and (tokens := self._closer.expected_tokens()):
            return tokens
        return self._matcher.expected_tokens() if self._matcher else []

    def push(self, token: int, confidence: float = 0.0) -> list[Piece]:
        """Reads the next token. `confidence` is the top probability at its position."""
        self._length += 1
        self._router.stops.active = self._length > self._plan.sampling.min_tokens
        if self._matcher:
            self._matcher.consume(token, self._router.phase is Channel.REASONING)
        if token in self._plan.ends:
            self.channel = None
            return self._end(cut_off=False)

        router, closer = self._router, self._closer
        before, closing = router.phase, closer is not None and closer.is_closing
        router.close_was_forced = closer is not None and closer.has_forced
        text = self._decode(token)
        router.cursor.unread += text
        try:
            next(self._parser)
        except EndOfReply:
            self.channel = router.phase
            return self._end(cut_off=False)

        # A token is reasoning if the thought was open before it, or if it gave some of the thought's text.
        pieces = router.pieces
        in_thought = (
            router.phase is Channel.REASONING
            and (before is Channel.REASONING or bool(pieces))
            and not closing
        )
        if in_thought:
            self.reasoning_tokens += 1
            self._maybe_close = self._maybe_close + 1 if 0 < len(text) <= len(router.cursor.unread) else 0
        elif self._maybe_close:  # if the last tokens spelt the closing tag, they were no reasoning
            were_text = closing or any(piece.channel is Channel.REASONING for piece in pieces)
            self.reasoning_tokens -= 0 if were_text else self._maybe_close
            self._maybe_close = 0
        is_text = router.phase is before and token not in self._symbols and not closing
        self.channel = router.phase if pieces or is_text else None
        if closer:
            closer.observe(token, text, confidence, in_thought)
            if router.phase is Channel.REASONING:
                closer.consider(self._decoder.getstate()[0], len(router.cursor.unread))
        if self._matcher and self._matcher.complete:
            return self._end(cut_off=False)
        router.pieces = []
        return pieces

    def cut(self) -> list[Piece]:
        """Ends the reply at the token limit."""
        return [] if self.finish else self._end(cut_off=True)

    def _decode(self, token: int) -> str:
        if (symbol := self._symbols.get(token)) is None:
            text = self._decoder.decode(self._bytes[token])
        else:
            text = self._decoder.decode(b"", final=True) + symbol
        if self._strips_space and self._bytes[token]:
            self._strips_space = False
            return text.removeprefix(" ")
        return text

    def _end(self, cut_off: bool) -> list[Piece]:
        router, cursor = self._router, self._router.cursor
        cursor.unread += self._decoder.decode(b"", final=True)
        cursor.ended, cursor.cut_off = True, cut_off
        try:
            next(self._parser, None)
        except Ended:
            pass
        except EndOfReply:
            cut_off = False
        router.flush_content()
        self.stop_string = router.stops.matched
        if cut_off:
            self.finish = "length"
        else:
            self.finish = "tool_calls" if router.whole_calls else "stop"
        if self.finish == "stop" and self.stop_string is None:
            if self._plan.needs_call:
                raise RequestError(
                    "a tool call was required, and the one that the model wrote cannot be read"
                )
            router.check_answer()
        pieces, router.pieces = router.pieces, []
        return pieces
