"""Messages from a worker to the daemon.

A generation gets `Failed` alone, or `Accepted`, any number of `Progress` and `Delta`, and then one
`Finished` per choice or one `Failed`. A query gets one answer or one `Failed`.
A transcription gets a `Transcribed` for each window, until the last one or a `Failed`.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Literal

from msgspec import Struct

from .commands import ModelKind
from .errors import Fault
from .speech import Position, SpeechSegment
from .split import Traffic

FinishReason = Literal["stop", "length", "tool_calls"]


class Channel(IntEnum):
    REASONING = 0
    CONTENT = 1
    CALL_NAME = 2  # opens the next call; the text is its whole name
    CALL_ARGUMENTS = 3  # the next part of the open call's arguments, as JSON text
    CALL_END = 4  # the open call is whole; a call that was cut off never gets this
    CHECK = 5  # the arguments of `validation.check`, as JSON; it must pass before what follows is sent


class Piece(Struct, array_like=True, gc=False):
    channel: Channel
    text: str


class Logprob(Struct, array_like=True):
    token: bytes
    logprob: float
    top: list[tuple[bytes, float]]
    channel: Channel | None  # None for a marker or an end token


class Usage(Struct):
    """The counts and times of one choice."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0

    @classmethod
    def of_choices(cls, choices: Sequence["Usage"]) -> "Usage":
        """The choices of one prompt. It counts once, and they take their time side by side."""
        return cls(
            prompt_tokens=max((choice.prompt_tokens for choice in choices), default=0),
            cached_tokens=min((choice.cached_tokens for choice in choices), default=0),
            completion_tokens=sum(choice.completion_tokens for choice in choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in choices),
            drafted_tokens=sum(choice.drafted_tokens for choice in choices),
            accepted_drafts=sum(choice.accepted_drafts for choice in choices),
            accepted_prediction_tokens=sum(choice.accepted_prediction_tokens for choice in choices),
            rejected_prediction_tokens=sum(choice.rejected_prediction_tokens for choice in choices),
            prompt_seconds=max((choice.prompt_seconds for choice in choices), default=0.0),
            decode_seconds=max((choice.decode_seconds for choice in choices), default=0.0),
        )


class Event(Struct, array_like=True, tag=True):
    id: int


class Accepted(Event):
    """The prompt is valid and fits, so the response may start."""

    prompt_tokens: int
    context: int  # the limit that it was accepted under
    prompt: bytes | None = None  # as the model reads it, if the request is traced


class Progress(Event):
    computed_tokens: int
    cached_tokens: int


class Delta(Event):
    choice: int
    tokens: list[int]
    pieces: list[Piece]
    logprobs: list[Logprob] | None = None
    confidences: list[float] | None = None  # thinking steering reads these, so a resume needs them
    raw: bytes | None = None  # the text of `tokens`, markers included, if the request is traced


class Finished(Event):
    choice: int
    reason: FinishReason
    stop_string: str | None
    usage: Usage


class Failed(Event):
    fault: Fault
    message: str


class Tokenized(Event):
    tokens: bytes  # int32: a text may have millions, and a list takes ten times the memory


class Detokenized(Event):
    text: str


class Embedded(Event):
    vectors: list[bytes]  # little-endian float32
    prompt_tokens: int


class Ranked(Event):
    logits: list[float]
    prompt_tokens: int


class Transcribed(Event):
    """One window of a recording."""

    segments: list[SpeechSegment]
    position: Position
    language: str  # its English name
    seconds: float  # how much of the recording is done
    duration: float | None  # of all of it, if the file says
    last: bool


Answer = Tokenized | Detokenized | Embedded | Ranked
RequestEvent = Accepted | Progress | Delta | Finished | Failed | Answer | Transcribed


class ModelInfo(Struct, frozen=True):
    kind: ModelKind
    context: int  # the lesser of the model's own and what the memory ceiling holds
    weight_bytes: int
    tools: bool = False
    thinking: bool = False
    template: str = ""
    drafters: tuple[str, ...] = ()
    min_budget: int = 0  # the least budget that serves one short request
    max_budget: int = 0  # the budget that serves one request of the model's own context, whatever the ceiling
    format: dict[str, str] = {}  # what was read from the chat template, for people
    infill: bool = False  # whether it can fill in the middle
    refused_adapters: dict[str, str] = {}  # by folder, why each cannot be used
    warnings: tuple[str, ...] = ()  # of what it runs without, such as a drafter that did not load


class Stats(Struct, frozen=True):
    memory_budget: int  # the latest that it was given, and now keeps to
    context: int
    memory_used: int = 0  # weights, live rows and cached prefixes
    peak_memory: int = 0  # as MLX measured it
    live_bytes: int = 0
    prefix_bytes: int = 0
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    # The least budget under which no running request is preempted. With none running, the least under which
    # the next one can run. So it is over `memory_budget` exactly when the worker is stalled for memory.
    memory_needed: int = 0
    memory_wanted: int = 0  # for the waiting requests too, up to `max_batch`, and for wide prefill chunks
    memory_full: bool = False  # some request waits in the queue for nothing but memory
    computed_tokens: int = 0  # rises with every token that passes through the model: the sign of progress
    # Tokens drafted and accepted since the load, by each drafter that runs a network or has been used.
    drafts: dict[str, tuple[int, int]] = {}
    # For each kind of attention call, the seconds of each form, the chosen one first. Empty until timed.
    attention: dict[str, dict[str, float]] = {}
    traffic: Traffic | None = None  # of the leader of a split


class Hello(Struct, frozen=True, tag=True):
    """A worker's first message. Its shape never changes, so any two versions can tell that they differ.

    A spare worker sends it again if mlxd was upgraded while it waited.
    """

    version: str


class Ready(Struct, frozen=True, tag=True):
    model: ModelInfo
    files: str  # a stamp of the files that it loaded. A reply resumes only under the same one


class LoadFailed(Struct, frozen=True, tag=True):
    message: str


class Update(Struct, frozen=True, tag=True):
    """One step's events. The loop sends at least one a second, so silence means that it is stuck."""

    events: list[RequestEvent]
    stats: Stats | None = None


Report = Hello | Ready | LoadFailed | Update
