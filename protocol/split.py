"""One model on several Macs. Each runs one rank: the leader is rank 0, and its nodes follow in order."""

from typing import Literal

from msgspec import Struct

SplitMode = Literal["pipeline", "tensor"]


class Split(Struct, frozen=True):
    """What the leader's config asks for."""

    nodes: tuple[str, ...]  # host:port
    mode: SplitMode | None = None  # None: by the link, and by what the architecture allows
    rdma: bool = True  # use JACCL if every pair of Macs has it


class Peer(Struct, frozen=True):
    """One rank, as the others reach it."""

    name: str  # for people
    address: str  # IPv4
    port: int = 0  # where it takes plans, unless it is the leader
    devices: tuple[str | None, ...] = ()  # under JACCL, its RDMA device towards each rank


class Part(Struct, frozen=True):
    """One rank's place in a split."""

    mode: SplitMode
    rank: int
    peers: tuple[Peer, ...]  # by rank, with itself
    layers: tuple[int, ...]  # of a pipeline: how many each rank runs. Rank 0 runs the last
    secret: bytes  # of this load alone: no worker sees the node key

    @property
    def backend(self) -> Literal["ring", "jaccl"]:
        return "jaccl" if self.peers[0].devices else "ring"


class LayerSizes(Struct, frozen=True):
    """How a checkpoint divides among some number of ranks. Sizes are of weights in memory."""

    refusals: dict[SplitMode, str]  # why a mode cannot be used
    layers: list[int] = []
    embedding_bytes: int = 0
    other_bytes: int = 0  # the output layer, and all else outside the layers
    shard_bytes: int = 0  # one rank's part of all layers, in a tensor split
    fixed_layers: tuple[int, ...] = ()  # the only division that its pipeline takes, if it takes only one
    tied_layers: list[int] = []  # each must be on the same Mac as the one before it


class Traffic(Struct):
    """What a leader has spent on sending plans, to all other ranks together."""

    steps: int = 0
    messages: int = 0
    bytes: int = 0
    seconds: float = 0.0
