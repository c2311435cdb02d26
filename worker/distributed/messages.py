"""What a leader's worker and the other ranks say to each other, over a socket of their own.

A rank sends `Loaded`, gets `Join`, and sends `Joined`. Then come steps, until `Stop` and `Stopped`.
"""

import msgspec
from msgspec import Struct

from ..plan.ops import DiskReport, EntryKey, Plan
from ..plan.spec import ModelSpec, Pressure


class _RankMessage(Struct, tag=True, array_like=True):
    pass


class Room(_RankMessage):
    """What the rank's node lends it, as in `SetBudget`. It is sent again whenever it changes."""

    budget: int
    ceiling: int
    pressure: Pressure = Pressure.NORMAL


class Loaded(_RankMessage):
    spec: ModelSpec  # of its own part
    identity: str
    activation_type: str
    ring_port: int
    room: Room


class Join(_RankMessage):
    identity: str  # of all parts together: a rank's caches depend on every other's weights
    ring_ports: list[int]


class Joined(_RankMessage):
    on_disk: list[tuple[EntryKey, int]] | None  # with their sizes; None if it keeps no disk cache


class Step(_RankMessage):
    number: int
    plan: Plan
    stray: list[EntryKey]  # entries to drop first: some ranks read them from their disks, and others failed


class Demand(_RankMessage):
    """The leader's `Stats` in the rank's bytes, for the node that lends them."""

    budget: int  # the latest `Room` that the leader keeps to
    needed: int
    wanted: int
    full: bool
    cached: int


class Reported(_RankMessage):
    reports: list[DiskReport]


class Stop(_RankMessage):
    pass


class Stopped(_RankMessage):
    pass


ToRank = Join | Step | Demand | Stop
ToLeader = Loaded | Joined | Room | Reported | Stopped

decode_to_rank = msgspec.msgpack.Decoder(ToRank).decode
decode_to_leader = msgspec.msgpack.Decoder(ToLeader).decode
