"""How the machine's memory is divided, and who leaves to make room. Plain functions of plain data."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import psutil

from ..config.catalog import Offer
from ..mac import recommended_working_set

Key = TypeVar("Key", bound=Hashable)

_LEAST_ROOM, _MOST_ROOM = 32_000_000, 4_000_000_000
_USEFUL_TOKENS = 2048
_WORKSPACE = 1.4  # a worker keeps part of its room for a pass's temporaries


def machine_budget() -> int:
    working_set = recommended_working_set()
    return int(0.9 * working_set) if working_set else psutil.virtual_memory().total // 2


def room_for(tokens: int, token_bytes: int) -> int:
    return int(_WORKSPACE * tokens * token_bytes)


def least_share(weight_bytes: int, token_bytes: int) -> int:
    """The weights, and enough room beside them to be of use. A small model's cache can outweigh it."""
    room = max(weight_bytes // 4, room_for(_USEFUL_TOKENS, token_bytes), _LEAST_ROOM)
    return weight_bytes + min(room, _MOST_ROOM)


def appetite(offer: Offer) -> int:
    """The room that one request of the greatest length takes.

    Dividing by it gives all models about the same fraction of their contexts, so a small one costs a
    large one little.
    """
    context = min(filter(None, (offer.checkpoint.context, offer.settings.context)), default=0)
    return max(offer.token_bytes * context or offer.weight_bytes, _LEAST_ROOM)


@dataclass(frozen=True)
class Tenant(Generic[Key]):
    key: Key
    need: int  # the least that it gets while it stays
    in_use: int = 0  # what its running requests hold on top of that, and give back when they end
    appetite: int = 1  # its weight when spare memory is divided
    last_used: float = 0.0
    busy: bool = False
    pinned: bool = False
    held: bool = False  # it takes no new requests, since an earlier plan is waiting for it
    leaving: bool = False

    @property
    def floor(self) -> int:
        return self.need + self.in_use


@dataclass(frozen=True)
class Plan(Generic[Key]):
    evict: tuple[Key, ...] = ()  # idle: stop them now
    drain: tuple[Key, ...] = ()  # busy: give them no new requests, and plan again when they are idle


def has_room(budget: int, tenants: Sequence[Tenant[Key]], need: int) -> bool:
    return sum(tenant.floor for tenant in tenants) + need <= budget


def plan_room(budget: int, tenants: Sequence[Tenant[Key]], need: int) -> Plan[Key] | None:
    """How to free `need` bytes, or None if the pinned tenants leave too little."""

    def gain(tenant: Tenant[Key]) -> int:
        return tenant.in_use if tenant.pinned else tenant.floor

    staying = [tenant for tenant in tenants if not tenant.leaving]
    short = sum(tenant.floor for tenant in staying) + need - budget
    # Keeping to the tenants already held stops two busy ones from taking turns to starve the newcomer.
    candidates = sorted(staying, key=lambda t: (t.busy, not t.held, t.pinned, t.last_used))
    chosen = []
    for tenant in candidates:
        if short > 0 and gain(tenant):
            chosen.append(tenant)
            short -= gain(tenant)
    if short > 0:
        return None
    for tenant in chosen[::-1]:  # a large tenant may have made the smaller ones before it unnecessary
        if short + gain(tenant) <= 0:
            chosen.remove(tenant)
            short += gain(tenant)
    return Plan(tuple(t.key for t in chosen if not t.busy), tuple(t.key for t in chosen if t.busy))


def divide(budget: int, tenants: Sequence[Tenant[Key]]) -> dict[Key, int]:
    """Each tenant gets its need and a part of the rest by appetite, so a lone one gets everything.

    Running requests matter only where they hold more than that part. So shares, and with them the contexts
    that clients are told, stay put while traffic comes and goes.
    """
    spare = max(0, budget - sum(tenant.need for tenant in tenants))
    appetites = sum(tenant.appetite for tenant in tenants)
    shares = {}
    for tenant in sorted(tenants, key=lambda t: -t.in_use / t.appetite if t.appetite else -math.inf):
        part = max(tenant.in_use, spare * tenant.appetite // appetites if tenant.appetite else 0)
        shares[tenant.key] = tenant.need + part
        spare, appetites = max(0, spare - part), appetites - tenant.appetite
    return shares
