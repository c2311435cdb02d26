import sys
from subprocess import PIPE, Popen

import pytest

from mlxd.daemon.pool.watchdog import Pulse, Watchdog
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


def test_a_process_that_gets_a_sliver_of_a_processor_has_a_pulse_and_a_blocked_one_has_none():
    code = "import time\nwhile input():\n end = time.process_time() + 0.021\n"
    code += " while time.process_time() < end: pass\n print(flush=True)"
    with Popen([sys.executable, "-S", "-c", code], stdin=PIPE, stdout=PIPE, bufsize=0) as child:
        pulse = Pulse(child.pid)
        for _ in range(2):
            child.stdin.write(b"work\n")
            child.stdout.readline()
            assert pulse.beats()
            wait_until(lambda: not pulse.beats(), 10)
        child.kill()
    assert not pulse.beats()
