"""The engine: a scheduler that decides, a runner that computes, and the clock between them."""

import time
from collections.abc import Callable
from pathlib import Path

from ..protocol.commands import Load
from ..protocol.events import RequestEvent
from . import device
from .model.loading import Model
from .plan.ops import Plan, Result
from .runner.disk import DiskTier
from .runner.images import ImageRunner
from .runner.runner import Runner
from .runner.store import Store
from .scheduler.scheduler import Scheduler
from .split.leader import Followers
from .vision.encoder import ImageEncoder

_SPILL_SECONDS, _SPILL_POLL_SECONDS = 15, 0.005  # another model waits for the memory meanwhile


class Engine:
    def __init__(
        self,
        model: Model,
        settings: Load,
        followers: Followers,
        wake: Callable[[], None],
        encoder: ImageEncoder | None = None,
    ) -> None:
        """`wake` is called from another thread when the disk has something to report."""
        disk = None
        if settings.disk_cache and settings.prefix_cache:
            disk = DiskTier(settings.disk_cache, model.identity, Path(settings.folder))
        self.scheduler = Scheduler(model.spec, settings, followers.on_disk(disk.entries() if disk else None))
        self.runner = Runner(model, Store(disk, wake), encoder and ImageRunner(encoder, followers.share))
        self.followers, self._has_disk = followers, disk is not None
        self.pressure = device.PressureGauge()
        self._weight_bytes, self._wire = model.spec.footprint.weight_bytes, settings.wire_memory
        self.set_budget(self.scheduler.ledger.budget)
        self.runner.reset_peak_memory()

    def step(self) -> list[RequestEvent]:
        now = time.perf_counter()
        plan = self.scheduler.schedule(now, max(self.pressure.read(now), self.followers.pressure))
        result = self._execute(plan)
        return self.scheduler.update(result, time.perf_counter())

    def _execute(self, plan: Plan) -> Result:
        self.followers.send(plan)
        result = self.runner.execute(plan)
        self.runner.store.drop(self.followers.combine(result))
        return result

    def set_budget(self, budget: int) -> list[RequestEvent]:
        """Ends any open pass first, so that the next step keeps to the new budget."""
        events: list[RequestEvent] = []
        self.scheduler.reconsider()
        while self.scheduler.pass_open:
            events += self.step()
        kept = self.followers.keep_to(budget)
        if self._has_disk and kept < self.scheduler.ledger.budget:
            events += self._spill(kept)
        self.scheduler.set_budget(kept)
        device.set_limits(budget, max(0, budget - self._weight_bytes), self._wire)
        return events

    def _spill(self, budget: int) -> list[RequestEvent]:
        """Let the disk take what a lower budget would evict, or a paused reply would be computed again."""
        events: list[RequestEvent] = []
        deadline = time.monotonic() + _SPILL_SECONDS
        while time.monotonic() < deadline and (plan := self.scheduler.spill(budget)) is not None:
            events += self.scheduler.update(self._execute(plan), time.perf_counter())
            time.sleep(_SPILL_POLL_SECONDS)
        return events

    def close(self) -> None:
        self._execute(self.scheduler.shut_down())
        with self.followers.stopping():
            self.runner.store.close()
