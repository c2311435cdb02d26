"""Messages from the daemon to a worker."""

from typing import Literal

from msgspec import Struct

from .generation import Generation, Prompt, Thinking

ModelKind = Literal["generate", "embed", "rerank"]


class DiskCache(Struct, frozen=True):
    folder: str  # shared by all workers
    max_bytes: int


class Load(Struct, frozen=True, tag=True):
    """The first command. Names with equal values here can share a worker."""

    folder: str
    kind: ModelKind = "generate"
    memory_budget: int | None = None  # the pool always sets it. In an offer, it is a fixed share or None
    context: int | None = None
    max_batch: int = 64
    speculation: bool = True
    draft_folder: str | None = None
    mtp_path: str | None = None  # a sidecar kept outside the model's folder
    prefix_cache: bool = True
    disk_cache: DiskCache | None = None
    kv_bits: Literal[4, 8] | None = None
    wire_memory: bool = True
    trust_remote_code: bool = False
    chat_template: str | None = None  # replaces the checkpoint's


class SetBudget(Struct, frozen=True, tag=True):
    """The worker sheds what it must, then reports the new budget and context in its `Stats`."""

    memory_budget: int


class Generate(Struct, frozen=True, tag=True):
    id: int
    generation: Generation


class Tokenize(Struct, frozen=True, tag=True):
    id: int
    prompt: Prompt
    thinking: Thinking = Thinking()


class Detokenize(Struct, frozen=True, tag=True):
    id: int
    tokens: list[int]


class Embed(Struct, frozen=True, tag=True):
    id: int
    inputs: list[str | list[int]]
    truncate: bool = False
    dimensions: int | None = None


class Rerank(Struct, frozen=True, tag=True):
    id: int
    query: str
    documents: list[str]
    truncate: bool = False


class Cancel(Struct, frozen=True, tag=True):
    """Gets no answer. Events of the request that are already on their way may still arrive."""

    id: int


Query = Tokenize | Detokenize | Embed | Rerank
Command = Load | SetBudget | Generate | Query | Cancel
