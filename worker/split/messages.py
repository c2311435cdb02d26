"""What a leader's worker and the other ranks say to each other, over a socket of their own.

A rank sends `Loaded`, gets `Join`, and sends `Joined`. Then come steps, until `Stop` and `Stopped`.
"""

import msgspec
from msgspec import Struct

from ..plan.ops import DiskReport, EntryKey, Plan
from ..plan.spec import ModelSpec, Pressure


class _Message(Struct, tag=True, array_like=True):
    pass


class Room(_Message):
    """What the rank's node lends it, as in `SetBudget`. It is sent again whenever it changes."""

    budget: int
    ceiling: int
    pressure: Pressure = Pressure.NORMAL


class Loaded(_Message):
    spec: ModelSpec  # of its own part
    identity: str
    activation_type: str
    ring_port: int
    room: Room


class Join(_Message):
    identity: str  # of all parts together: a rank's caches depend on every other's weights
    ring_ports: list[int]


class Joined(_Message):
    on_disk: list[tuple[EntryKey, int]] | None  # with their sizes; None if it keeps no disk cache


class Step(_Message):
    number: int
    plan: Plan
    stray: list[EntryKey]  # entries to drop first: some ranks read them from their disks, and others failed


class Demand(_Message):
    """The leader's `Stats` in the rank's bytes, for the node that lends them."""

    budget: int  # the latest `Room` that the leader keeps to
    needed: int
    wanted: int
    full: bool
    cached: int


class Reported(_Message):
    reports: list[DiskReport]


class Stop(_Message):
    pass


class Stopped(_Message):
    pass


ToRank = Join | Step | Demand | Stop
ToLeader = Loaded | Joined | Room | Reported | Stopped

decode_to_rank = msgspec.msgpack.Decoder(ToRank).decode
decode_to_leader = msgspec.msgpack.Decoder(ToLeader).decode
