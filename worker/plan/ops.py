"""A step's plan, and its result.

A plan is a list of operations, carried out in order. It names live caches by batch id and cached prefixes by
key, holds no array, and encodes as MessagePack. So a runner needs nothing else, wherever it is.
"""

import hashlib
from enum import IntEnum

from msgspec import Struct

from ...protocol.errors import Fault
from .sampling import Logprobs, SampleRequest
from .spans import ImageSpan, PreparedImage


class EntryKind(IntEnum):
    SPAN = 0  # keys and values of the entry's own tokens
    SNAPSHOT = 1  # window and recurrent state after the entry's last token
    # These two share the prefixes' memory, but are never on disk.
    FEATURES = 2  # what the vision tower made of an image
    TOWER = 3


def block_hash(parent: bytes, tokens: bytes) -> bytes:
    return hashlib.sha256(parent + tokens).digest()


class EntryKey(Struct, frozen=True, array_like=True, gc=False):
    """Names an entry of the prefix cache by its content."""

    kind: EntryKind
    parent: bytes  # the hash of all the blocks before it
    tokens: bytes  # up to a block of ids, as uint32

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // 4

    @property
    def name(self) -> str:
        return hashlib.sha256(bytes([self.kind]) + block_hash(self.parent, self.tokens)).hexdigest()[:40]


TOWER_KEY = EntryKey(EntryKind.TOWER, b"", b"")


def features_key(digest: bytes) -> EntryKey:
    return EntryKey(EntryKind.FEATURES, digest, b"")


class _Op(Struct, tag=True, array_like=True):
    pass


# Live caches.


class Restore(_Op):
    """Make a batch of one row from a cached prefix, which may be empty."""

    batch: int
    length: int
    capacity: int
    spans: list[EntryKey]
    snapshot: EntryKey | None
    move: bool  # free the spans as they are copied
    shift: int = 0  # the next token's position minus `length`, which images with 3-D positions lower


class Save(_Op):
    """Copy parts of a row into the prefix cache."""

    batch: int
    row: int
    spans: list[tuple[int, EntryKey]]  # each with its first token's position
    snapshot: EntryKey | None
    move: bool  # free the batch as it is copied


class RowGroup(Struct, array_like=True):
    """Rows whose keys and values share buffers, each a rectangle of slots by capacity."""

    rows: list[tuple[int, int]]  # a batch, and a row of it
    slots: int
    capacity: int
    host: int | None = None  # one of `rows`, whose group's buffers this one takes over


class Regroup(_Op):
    """Have a batch hold exactly these rows. Any other batch that one comes from is freed."""

    batch: int
    groups: list[RowGroup]
    by_layer: bool  # memory allows a second copy of one layer only

    @property
    def batches(self) -> set[int]:
        return {batch for group in self.groups for batch, _ in group.rows}


class Free(_Op):
    batch: int


# The prefix cache. The disk works in the background, and answers in a later `Result`.


class Evict(_Op):
    keys: list[EntryKey]


class Write(_Op):
    """See that the disk has these entries, and mark them there as just used, in this order."""

    keys: list[EntryKey]


class Read(_Op):
    keys: list[EntryKey]


class Delete(_Op):
    """Remove an entry from the disk."""

    key: EntryKey


# Images. One is encoded at a time, and its features stay until they are evicted.


class Encode(_Op):
    """Begin an image, or go on with it. `Result.encoded` says whether the time was enough."""

    image: PreparedImage
    seconds: float


# Passes.


class Draft(_Op):
    """Run a drafter's network. Its drafts stay on the device, for the `Forward` that follows."""

    batch: int
    drafter: str
    tokens: list[list[int]]  # for each row, those that the drafter's cache lacks
    depth: int  # 0 only catches up
    requests: list[SampleRequest]  # of each row's first draft


class Segment(Struct, array_like=True, gc=False):
    """One row's part in a pass: tokens that are known and not yet computed, and then any drafts."""

    sequence: int
    start: int
    tokens: list[int]
    drafts: list[int] | int = 0  # the tokens, or how many to take from `Draft`
    image: ImageSpan | None = None  # some of the tokens are this image's. The pass then has one row
    adapter: int = 0

    @property
    def num_drafts(self) -> int:
        return self.drafts if isinstance(self.drafts, int) else len(self.drafts)


class Forward(_Op):
    """One pass of the model, with a segment for each row.

    With drafts, it leaves logits after every input and stays open until `Commit`. Without, it leaves them
    only after each row's last token.
    """

    batch: int
    segments: list[Segment]


class Sample(_Op):
    batch: int
    cells: list[int]  # indices into the last pass's logits, row by row
    requests: list[SampleRequest]


class OverlappedForward(_Op):
    """Start the next pass on the tokens just sampled, before the host has read them."""

    batch: int


class Commit(_Op):
    """Close a pass with drafts: each row keeps so many of its inputs, and forgets the rest."""

    batch: int
    keep: list[int]


class TimeAttention(_Op):
    """Time one form of attention. It is planned only for an idle worker."""

    free_bytes: int


CacheOp = Restore | Save | Regroup | Free | Evict | Write | Read | Delete
Op = CacheOp | Encode | Draft | Forward | Sample | OverlappedForward | Commit | TimeAttention
Plan = list[Op]


class DiskReport(Struct, array_like=True):
    """One `Write` or `Read` has ended."""

    was_read: bool
    present: list[EntryKey]  # now on the disk, and after a read in memory too
    absent: list[EntryKey]  # not written, not readable, or removed to make room


class Result(Struct):
    tokens: list[int] = []  # one for each of `Sample`'s requests
    logprobs: dict[int, Logprobs] = {}  # by index in `tokens`
    clear_winners: set[int] = set()  # the indices that passed `check_clear_winner`
    overflowed: list[int] = []  # the rows of a pass in float16 whose results are not numbers
    drafts: list[list[int]] = []  # what `Draft` proposed, for each row
    other_seconds: float = 0.0  # the time that went not to the pass, but to cache operations
    workspace: int | None = None  # the memory that a wide pass took, if it could be measured
    disk: list[DiskReport] = []
    encoded: bool | None = None  # None without an `Encode`
    encode_error: tuple[str, Fault] | None = None  # why it failed, which ends only its image's request
