"""Between a leader's daemon and a node. The leader asks, and each request gets one reply.

A connection holds at most one part, which ends when the leader has been silent for `SILENCE_SECONDS`.
No message carries a path or code: a node looks names up among its own models.
"""

from ipaddress import IPv4Address
from typing import Literal

import msgspec
from msgspec import Struct

from ...protocol.split import Part

POLL_SECONDS = 0.5
SILENCE_SECONDS = 5
MAX_MESSAGE_BYTES = 1 << 20


class _NodeMessage(Struct, tag=True):
    pass


class Handshake(_NodeMessage):
    """The first request, and its reply. Its shape never changes, so any two versions can be compared."""

    versions: dict[str, str]


class Describe(_NodeMessage):
    names: list[str]  # of one model; the first that the node knows counts


class RdmaPort(Struct, frozen=True):
    device: str
    interface: str  # its IPv4 address and mask, as in 192.168.0.1/30


class Offer(_NodeMessage):
    name: str
    files: dict[str, str]  # a digest of each
    free: int  # the memory that it could give the model now
    ceiling: int  # and once its busy models are idle
    rdma: list[RdmaPort]


class Start(_NodeMessage):
    name: str
    part: Part  # the node fills in its own port
    weight_bytes: int  # estimates, for the part
    token_bytes: int
    kv_bits: Literal[4, 8] | None
    disk_cache: bool
    dtype: Literal["auto", "float16"] = "auto"

    def __post_init__(self) -> None:
        """As rank 0 a node would lead, and at 0.0.0.0 it would open its ring on every network."""
        if not 0 < self.part.rank < len(self.part.peers):
            raise ValueError(f"a node cannot be rank {self.part.rank} of {len(self.part.peers)}")
        for peer in self.part.peers:
            if IPv4Address(peer.address).is_unspecified:
                raise ValueError(f"{peer.address} is no Mac's own address")


class Poll(_NodeMessage):
    busy: bool  # the model has requests
    pinned: bool
    can_resume: bool = True  # its replies may be paused
    position: tuple[str, int] | None = None  # of its oldest reply, by which the node sees a turn begin


class End(_NodeMessage):
    """Its reply is the part's state just before, and comes once its memory is free."""


class PartState(_NodeMessage):
    state: Literal["waiting", "loading", "ready", "failed", "ended"]
    cause: str = ""  # why it waits, failed to load or ended
    port: int = 0
    pid: int | None = None
    weight_bytes: int = 0
    memory_used: int = 0
    memory_budget: int = 0
    wanted_by: str | None = None  # another model needs the memory, so the leader should unload this one


class Refusal(_NodeMessage):
    cause: str


Request = Handshake | Describe | Start | Poll | End
Reply = Handshake | Offer | PartState | Refusal

decode_request = msgspec.msgpack.Decoder(Request).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
