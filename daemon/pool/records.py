"""What the pool shows of itself to the API, the page and the command line."""

from enum import StrEnum
from typing import Literal, get_args

from msgspec import Struct

from ...protocol.commands import ModelKind
from ...protocol.events import FinishReason, ModelInfo, Stats, Usage
from ...protocol.split import SplitMode
from ..config.schema import ReasoningFormat

Health = Literal["starting", "ok", "degraded", "unavailable", "stopping"]
Phase = Literal["queued", "prefill", "decode", "paused"]
SUCCESSES = ("ok", *get_args(FinishReason))


class State(StrEnum):
    STOPPED = "stopped"
    STARTING = "starting"  # also while it waits to start again after a crash
    READY = "ready"
    UNLOADING = "unloading"  # only on a card: it was asked to, and stops when its running requests end
    STOPPING = "stopping"
    FAILED = "failed"


class PartCard(Struct, frozen=True, kw_only=True):
    """One Mac's part of a split model."""

    rank: int
    node: str | None  # None: the leader
    split: SplitMode
    link: str  # ring or jaccl
    layers: tuple[int, int]  # the first and the last
    state: str  # waiting (for memory), loading, ready, failed, ended or lost
    pid: int | None
    weight_bytes: int
    memory_used: int
    memory_budget: int
    round_trip: float | None  # of the last heartbeat, in seconds


class ModelCard(Struct, frozen=True, kw_only=True):
    """One name that the server offers, or would if it could be loaded."""

    name: str
    worker: str  # the first of the names that share this one's worker: count memory once per worker
    folder: str = ""
    kind: ModelKind = "generate"
    architecture: str = ""
    quantization_bits: int | None = None
    size: int = 0  # bytes of weights on disk
    modified: float = 0.0
    context: int | None = None  # None: not loaded, and the checkpoint does not say
    reasoning_format: ReasoningFormat = "parsed"
    state: State
    pinned: bool = False
    expires: float | None = None  # Unix time at which an idle model leaves
    error: str | None
    offered: bool  # false while its files are missing or do not load
    restarts: int = 0
    pid: int | None = None
    info: ModelInfo | None = None
    stats: Stats | None = None
    quantization: str | None = None
    parameters: int = 0
    embedding_length: int | None = None
    vision: bool = False  # whether it reads images
    no_vision_reason: str = ""  # why not, where it was made to
    adapter: str | None = None  # the folder of its LoRA adapter
    parts: list[PartCard] = []  # by rank, while it is split over several Macs

    @classmethod
    def of_missing(cls, name: str, cause: str) -> "ModelCard":
        """Nothing is known of a model whose files cannot be read."""
        return cls(name=name, worker=name, state=State.FAILED, error=cause, offered=False)


class RunningRequest(Struct, frozen=True, kw_only=True):
    id: str
    model: str
    operation: str
    phase: Phase
    waiting_for: str | None  # completes "it waits for"
    seconds: float
    prompt_tokens: int
    computed_tokens: int
    cached_tokens: int
    completion_tokens: int


class RequestRecord(Struct, frozen=True, kw_only=True):
    """A request that has ended."""

    id: str
    model: str
    operation: str  # generate, tokenize, detokenize, embed, rerank or transcribe
    outcome: str  # a finish reason, "ok" for a query, "cancelled", or the value of a `Fault`
    choices: int
    usage: Usage  # the prompt once, and the choices summed
    seconds: float
    queue_seconds: float  # until a worker first had it, loading included
    first_token_seconds: float | None
    resumes: int

    def log_line(self) -> str:
        usage = self.usage
        line = f"{self.operation} id={self.id} model={self.model!r} outcome={self.outcome}"
        line += f" prompt={usage.prompt_tokens}"
        if self.first_token_seconds is not None:
            line += f" cached={usage.cached_tokens} completion={usage.completion_tokens}"
            line += f" first_token={self.first_token_seconds:.3f}s"
        decoded = usage.completion_tokens - self.choices  # each choice's first token comes of the prefill
        if decoded > 0 and usage.decode_seconds:
            line += f" speed={decoded / usage.decode_seconds:.1f}tok/s"
        if usage.drafted_tokens:
            line += f" drafts={usage.accepted_drafts}/{usage.drafted_tokens}"
        if self.resumes:
            line += f" resumes={self.resumes}"
        return f"{line} queued={self.queue_seconds:.3f}s total={self.seconds:.3f}s"


class Counters(Struct):
    """Totals since the daemon started. Tokens are those of generation, running replies included."""

    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0
    first_tokens: int = 0  # how many waits are summed in `first_token_seconds`
    first_token_seconds: float = 0.0
    worker_restarts: int = 0

    def add(self, record: RequestRecord) -> None:
        self.requests += 1
        self.errors += record.outcome not in (*SUCCESSES, "cancelled")
        if record.operation != "generate":
            return
        self.prompt_tokens += record.usage.prompt_tokens
        self.cached_tokens += record.usage.cached_tokens
        self.completion_tokens += record.usage.completion_tokens
        self.drafted_tokens += record.usage.drafted_tokens
        self.accepted_drafts += record.usage.accepted_drafts
        if record.first_token_seconds is not None:
            self.first_tokens += 1
            self.first_token_seconds += record.first_token_seconds


class Status(Struct, frozen=True, kw_only=True):
    version: str
    health: Health
    started: float  # Unix time
    uptime: float
    memory_budget: int
    memory_used: int
    models: list[ModelCard]
    spare_pid: int | None  # of the process that waits to load the next model
    unusable: dict[str, str]  # models on disk that are not offered, each with the reason
    requests: list[RunningRequest]
    counters: Counters
    config_error: str | None  # why the file on disk is not the config in force
