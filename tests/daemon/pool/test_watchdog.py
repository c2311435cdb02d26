import asyncio
import sys
from subprocess import PIPE, Popen

import pytest
import uvloop

from mlxd.daemon.catalog.live import LiveConfig
from mlxd.daemon.home import Home
from mlxd.daemon.pool.processes.launcher import Launcher
from mlxd.daemon.pool.processes.link import WorkerLink
from mlxd.daemon.pool.processes.watchdog import ActivityProbe, Watchdog
from mlxd.daemon.pool.worker import Worker
from mlxd.protocol.events import Stats, Update
from support.server import wait_until


@pytest.mark.parametrize(
    ("heard", "advanced", "computing", "hung_after"),
    [
        pytest.param(False, False, False, 10, id="frozen"),
        pytest.param(False, False, True, 50, id="spinning in one step"),
        pytest.param(True, False, True, 50, id="reporting but getting nowhere"),
        pytest.param(True, True, True, None, id="a long prefill"),
    ],
)
def test_only_lack_of_progress_is_a_hang(heard, advanced, computing, hung_after):
    watchdog = Watchdog()

    def is_hung():
        watchdog.heard, watchdog.advanced = heard, advanced
        return watchdog.tick(1, computing, timeout=10)

    assert next((second for second in range(1, 1000) if is_hung()), None) == hung_after


@pytest.mark.parametrize(
    ("stats", "hangs"),
    [
        pytest.param(lambda tick: Stats(9, 9, computed_tokens=tick), False, id="re-reading a resumed prompt"),
        pytest.param(lambda tick: Stats(9, 9, memory_needed=10), False, id="stalled for memory"),
        pytest.param(lambda tick: Stats(9, 9, computed_tokens=1, peak_memory=tick), True, id="stuck"),
    ],
)
def test_any_computed_token_is_progress_though_no_event_shows_it(stats, hangs):
    watchdog, verdicts = Watchdog(), []
    for tick in range(100):
        watchdog.heard = True
        watchdog.observe(Update([], stats(tick)), idle=False)
        verdicts.append(watchdog.tick(1, computing=True, timeout=10))
    assert any(verdicts) == hangs


def test_a_process_that_gets_a_sliver_of_a_processor_has_a_pulse_and_a_blocked_one_has_none():
    code = "import time\nwhile input():\n end = time.process_time() + 0.021\n"
    code += " while time.process_time() < end: pass\n print(flush=True)"
    with Popen([sys.executable, "-S", "-c", code], stdin=PIPE, stdout=PIPE, bufsize=0) as child:
        probe = ActivityProbe(child.pid)
        for _ in range(2):
            child.stdin.write(b"work\n")
            child.stdout.readline()
            assert probe.active()
            wait_until(lambda: not probe.active())
        child.kill()
    assert not probe.active()


def test_a_worker_that_can_never_connect_is_hung(tmp_path, echo_folders, monkeypatch):
    # Its tries at connecting use a little CPU, which Linux counts too coarsely to show in so short a test.
    monkeypatch.setattr(ActivityProbe, "active", lambda self: True)

    class Unreachable(WorkerLink):
        def __init__(self, sockets):
            super().__init__(sockets)
            self.remove_address()  # as a cleaner of temporary files might

    monkeypatch.setattr("mlxd.daemon.pool.processes.process.WorkerLink", Unreachable)

    async def first_error():
        live = LiveConfig(Home(tmp_path), {"m": echo_folders["qwen3"]}, {"hang_timeout": 1})
        launcher, restarted = Launcher(live.home.sockets, print), asyncio.Event()
        worker = Worker(live.catalog.models["m"], live, launcher, restarted.set)
        worker.start(10**9, 10**9)
        try:
            await asyncio.wait_for(restarted.wait(), 30)
            return worker.error
        finally:
            worker.stop("the test is over")
            await worker.stopped()

    assert "no progress" in uvloop.run(first_error())
