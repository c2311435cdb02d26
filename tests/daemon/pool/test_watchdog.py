import pytest

from mlxd.daemon.pool.watchdog import Watchdog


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
