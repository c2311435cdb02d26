"""Decides which workers run. Every decision is made in `_plan`, afresh from the state of all of them.

Models get memory in the order in which they asked for it. The first in line evicts idle models, and holds
back the new requests of busy ones until they are idle too. So nothing is stopped mid-request, and nobody
waits for ever.
"""

import asyncio
import math
import time
from collections.abc import Callable

from ...protocol.commands import Load
from ..config.catalog import Offer
from ..config.live import LiveConfig
from ..config.units import format_size
from .memory import Tenant, appetite, divide, has_room, least_share, machine_budget, plan_room, room_for
from .records import State
from .worker import Surroundings, Worker

_GROWTH = 1.25  # room for running replies to grow in


class Fleet:
    def __init__(
        self, live: LiveConfig, restarted: Callable[[], None], outdated: Callable[[str], None]
    ) -> None:
        self.workers: dict[Load, Worker] = {}
        self._live = live
        self._around = Surroundings(
            live.home.sockets, lambda: live.config.hang_timeout, self.replan, restarted, outdated
        )
        self._machine_budget = machine_budget()
        self._offered: set[Load] = set()
        self._pins: dict[str, bool] = {}  # by name, over the config's
        self._line: list[Worker] = []
        self._loop = asyncio.get_running_loop()
        self._plan_due = self._closed = False
        self._alarm: asyncio.TimerHandle | None = None
        live.listeners.append(self._follow_config)
        self._follow_config()

    @property
    def budget(self) -> int:
        return self._live.config.memory_budget or self._machine_budget

    def worker_for(self, offer: Offer) -> Worker:
        if offer.load not in self.workers:
            self.workers[offer.load] = Worker(offer, self._around)
        return self.workers[offer.load]

    def need(self, worker: Worker) -> int:
        """A model that fits only with less room than usual may still run alone."""
        least = least_share(worker.weight_bytes, worker.token_bytes)
        return worker.load.memory_budget or min(least, max(self.budget, worker.weight_bytes + 1))

    def pin(self, load: Load, pinned: bool) -> None:
        self._pins |= {
            name: pinned for name, offer in self._live.catalog.offers.items() if offer.load == load
        }
        self._follow_config()

    def replan(self) -> None:
        """Plan once the current event is dealt with, so that no plan sees a half-made change."""
        if not self._plan_due:
            self._plan_due = True
            self._loop.call_soon(self._plan)

    async def close(self) -> None:
        self._closed = True
        for worker in self.workers.values():
            worker.stop("mlxd is stopping")
        await asyncio.gather(*(worker.task for worker in self.workers.values() if worker.task))

    def _follow_config(self) -> None:
        offers = self._live.catalog.offers.values()
        self._offered = {offer.load for offer in offers}
        for worker in self.workers.values():
            worker.pinned = False
            worker.forgive()
            if worker.load in self._offered:
                worker.appetite = 0
        for offer in reversed(offers):  # so that each worker is left with the first of its names
            worker = self.worker_for(offer)
            worker.name, worker.appetite = offer.name, max(worker.appetite, appetite(offer))
            if not worker.resident:
                worker.context = offer.checkpoint.context  # the budget may have changed
            worker.pinned |= self._pins.get(offer.name, offer.settings.pinned)
        self.replan()

    def _plan(self) -> None:
        self._plan_due = False
        if self._closed:
            return
        now = time.monotonic()
        self._dismiss_idle(now)
        self._line += [worker for worker in self.workers.values() if worker not in self._line]
        self._line = [worker for worker in self._line if self._wants_to_start(worker, now)]
        held = self._make_room()
        tenants = self._tenants()
        for worker, share in divide(self.budget, tenants).items():
            worker.set_share(share)
        may_load = not any(tenant.key.shrinking for tenant in tenants)
        for worker in self.workers.values():
            worker.held = worker in held or worker.unloading
            if worker.state is State.STARTING and may_load:
                worker.send_load()
            elif worker.state is State.READY:
                worker.jobs.dispatch(admit_new=not worker.held)
        self._set_alarm(now)

    def _dismiss_idle(self, now: float) -> None:
        for load, worker in list(self.workers.items()):
            if worker.unloading and not worker.busy:
                worker.stop("asked to")
            elif worker.jobs:
                continue
            elif load not in self._offered:
                worker.stop("the config changed")
                if not worker.resident:
                    del self.workers[load]
            elif self.expiry(worker) <= now:
                worker.stop("idle")

    def expiry(self, worker: Worker) -> float:
        offers = self._live.catalog.offers
        offer = offers.get(worker.last_name) or offers.get(worker.name)
        if worker.state is not State.READY or worker.jobs or worker.pinned or not offer:
            return math.inf
        timeout = offer.settings.idle_timeout if worker.keep_alive is None else worker.keep_alive
        return worker.last_used + timeout if timeout >= 0 else math.inf

    def _wants_to_start(self, worker: Worker, now: float) -> bool:
        return not worker.resident and bool(worker.jobs or (worker.pinned and now >= worker.retry_at))

    def _make_room(self) -> set[Worker]:
        """Start the workers in line while they fit. Returns the busy ones that the next one waits for."""
        while True:
            tenants = self._tenants()
            first = self._line[0] if self._line else None
            need = self.need(first) if first else 0  # with nobody in line, the budget may still have shrunk
            if first and has_room(self.budget, tenants, need):
                self._line.pop(0).start()
                continue
            plan = plan_room(self.budget, tenants, need)
            if first and plan is None:
                self._line.pop(0).refuse(self._figures(first, tenants))
                continue
            for worker in plan.evict if plan else ():
                worker.stop(f"{first.name} needs the memory" if first else "over the memory budget")
            return set(plan.drain if plan else ())

    def _tenants(self) -> list[Tenant[Worker]]:
        return [self._tenant(worker) for worker in self.workers.values() if worker.resident]

    def _tenant(self, worker: Worker) -> Tenant[Worker]:
        need, leaving = self.need(worker), worker.state is State.STOPPING
        stats, fixed = worker.stats, worker.load.memory_budget is not None
        if leaving:
            holds = stats.memory_used if stats else 0
        elif worker.busy:
            # A prompt that is queued, or waits out a crash, holds nothing yet, but was promised its room.
            promised = room_for(worker.jobs.longest_row, worker.token_bytes)
            holds = min(worker.share, need + int(_GROWTH * max(promised, stats.live_bytes if stats else 0)))
        else:
            holds = 0
        return Tenant(
            worker,
            need,
            in_use=max(0, holds - need),
            appetite=0 if fixed or leaving else worker.appetite,
            last_used=worker.last_used,
            busy=worker.busy,
            pinned=worker.pinned,
            held=worker.held,
            leaving=leaving,
        )

    def _figures(self, worker: Worker, tenants: list[Tenant[Worker]]) -> str:
        figures = (
            f"it needs {format_size(self.need(worker))} of memory "
            f"({format_size(worker.weight_bytes)} for its weights), "
            f"and memory_budget is {format_size(self.budget)}"
        )
        if self.need(worker) > self.budget:
            return figures
        pinned = [f"{t.key.name} {format_size(t.need)}" for t in tenants if t.pinned and not t.leaving]
        return f"{figures}, of which pinned models hold: {', '.join(pinned)}"

    def _set_alarm(self, now: float) -> None:
        """Wake for the next idle timeout, or the next try at a pinned model that failed."""
        if self._alarm:
            self._alarm.cancel()
        workers = self.workers.values()
        retries = [worker.retry_at for worker in workers if worker.pinned and worker.retry_at > now]
        soonest = min([*retries, *map(self.expiry, workers)], default=math.inf)
        if soonest < math.inf:
            self._alarm = self._loop.call_later(max(soonest - now, 0.01), self.replan)
