"""Runs the scheduler's plans on this Mac. `distributed/leader.py` extends it to several."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
from msgspec.structs import replace

from ...protocol.commands import Load, SetBudget
from ...protocol.events import Stats
from ..model import device
from ..model.loading import Model
from ..model.vision.encoder import ImageEncoder
from ..plan.ops import Plan, Result
from ..plan.spec import Pressure
from ..runtime.link import Link
from .runner.disk import DiskTier
from .runner.images import ImageRunner
from .runner.runner import Runner
from .runner.store import Store


class Executor:
    """All that the engine knows of the hardware: what fits on it, and what a plan gave."""

    def __init__(
        self,
        model: Model,
        load: Load,
        link: Link,
        encoder: ImageEncoder | None,
        new_runner: Callable[[Model, Store, ImageRunner | None], Runner] = Runner,
    ) -> None:
        disk = None
        if load.disk_cache and load.prefix_cache:
            disk = DiskTier(load.disk_cache, model.identity, Path(load.folder))
        self.spec = model.spec
        self.on_disk = disk.scan() if disk else None  # the size of each entry at the start
        images = ImageRunner(encoder, self.share_features) if encoder else None
        self.runner = new_runner(model, Store(disk, lambda: link.call_soon(lambda: None)), images)
        self.runner.reset_peak_memory()
        self._gauge, self._wire = device.PressureGauge(), load.wire_memory
        self._limit = 0  # the budget that the device was last given

    def execute(self, plan: Plan) -> Result:
        return self.runner.execute(plan)

    def share_features(self, features: mx.array) -> mx.array:
        """Make the vision tower's output available wherever the model's layers run."""
        return features

    def pressure(self, now: float) -> Pressure:
        return self._gauge.read(now)

    def usable(self, granted: SetBudget) -> SetBudget:
        """How much of what the pool has granted the scheduler may plan with."""
        return granted

    def set_limits(self, budget: int) -> None:
        if budget != self._limit:
            device.set_limits(budget, max(0, budget - self.spec.footprint.weight_bytes), self._wire)
            self._limit = budget

    def report(self, stats: Stats) -> Stats:
        """Add the executor's figures to the scheduler's, on their way to the pool."""
        return replace(stats, peak_memory=self.runner.peak_memory, attention=self.runner.timings.report)

    def close(self) -> None:
        self.runner.store.close()
