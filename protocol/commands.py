"""Messages from the daemon to a worker."""

from typing import Literal

from msgspec import Struct

from .adapter import Adapter
from .generation import Generation, Prompt, Thinking
from .speech import Position
from .split import Part, Split

ModelKind = Literal["generate", "embed", "rerank", "transcribe"]


class DiskCache(Struct, frozen=True):
    folder: str  # shared by all workers
    max_bytes: int


class Load(Struct, frozen=True, tag=True):
    """The first command. Names with equal values here can share a worker."""

    folder: str
    kind: ModelKind = "generate"
    memory_budget: int | None = None  # set by the pool. In the catalog: `memory_share`, or None
    context: int | None = None
    max_batch: int = 64
    speculation: bool = True
    draft_folder: str | None = None  # a drafter of any kind, which takes the place of all others
    mtp_path: str | None = None  # a sidecar kept outside the model's folder
    found_drafters: tuple[str, ...] = ()  # folders found on disk. One that fails to load is skipped
    prefix_cache: bool = True
    disk_cache: DiskCache | None = None
    kv_bits: Literal[4, 8] | None = None
    dtype: Literal["auto", "float16"] = "auto"  # auto: the checkpoint's own
    wire_memory: bool = True
    trust_remote_code: bool = False
    chat_template: str | None = None  # replaces the checkpoint's
    adapters: tuple[Adapter, ...] = ()  # of all the names that share the worker
    checks_folder: str | None = None  # where to remember what the load-time checks found
    memory_ceiling: int | None = None  # as in `SetBudget`. None: the same as the budget
    split: Split | None = None
    part: Part | None = None  # of a split. The pool or the node sets it


class SetBudget(Struct, frozen=True, tag=True):
    """The pool owns all memory, and lends it to workers. Both sizes include the weights.

    The context, and so which requests are accepted, follows from the ceiling alone. A request that was
    accepted is never cut or refused for memory, even if the ceiling falls later. Under a smaller budget the
    worker evicts prefixes, then preempts requests, if need be all of them. It resumes them, the oldest
    first, when the budget allows. It answers at once with `Stats`, which say what it needs.
    """

    memory_budget: int  # what the worker may use now
    memory_ceiling: int  # the most that it can be granted: the total less pinned models, or its fixed share


class Generate(Struct, frozen=True, tag=True):
    id: int
    generation: Generation
    # From `Accepted`, when a request is sent again. It overrules the context that the ceiling now gives.
    accepted_context: int | None = None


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
    truncate: bool | None = None  # a long text is cut, refused, or with None read in windows
    dimensions: int | None = None


class Rerank(Struct, frozen=True, tag=True):
    id: int
    query: str
    documents: list[str]
    truncate: bool | None = None
    max_document_tokens: int | None = None
    instruction: str | None = None  # replaces the checkpoint's default prompt


class Transcribe(Struct, frozen=True, tag=True):
    id: int
    path: str  # of the daemon's copy of the upload, which may be gigabytes
    translate: bool = False  # into English
    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0
    words: bool = False  # whether to time each word
    position: Position = Position()


class Cancel(Struct, frozen=True, tag=True):
    """Gets no answer. Events of the request that are already on their way may still arrive."""

    id: int


Query = Tokenize | Detokenize | Embed | Rerank
Command = Load | SetBudget | Generate | Query | Transcribe | Cancel
