import mlx.core as mx
import pytest

from mlxd.worker.engine import engine
from mlxd.worker.engine.runner import runner
from mlxd.worker.model import measure
from mlxd.worker.model.attention import timings
from mlxd.worker.model.vision import encoder
from mlxd.worker.services import generation

_TICK = 2**-10  # a power of two, so that a difference of two readings is exact however late they are


class Clock:
    """Stands in for the `time` module. Work takes one tick, and a worker is idle only through `sleep`."""

    def __init__(self):
        self._worked = self._slept = 0.0

    def perf_counter(self):
        self._worked += _TICK
        return self._worked + self._slept

    def monotonic(self):
        return self._slept

    def sleep(self, seconds):
        self._slept += seconds


@pytest.fixture(scope="session", autouse=True)
def clock():
    """The engine plans by how long its passes take, so on a real clock a seeded test differs in each run.

    The scheduler's tests cover other speeds in the simulator, and the daemon's tests run on the real clock.
    """
    simulated = Clock()
    with pytest.MonkeyPatch.context() as patch:
        for module in (engine, runner, measure, timings, encoder, generation):
            patch.setattr(module, "time", simulated)
        yield simulated


@pytest.fixture(autouse=True)
def seeded_arrays():
    mx.random.seed(0)
