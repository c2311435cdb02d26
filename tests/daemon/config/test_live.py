import asyncio
import threading

from mlxd.daemon.config import live as live_module
from mlxd.daemon.config.live import LiveConfig
from mlxd.daemon.home import Home


def test_a_disk_that_does_not_answer_delays_only_the_first_request(tmp_path, monkeypatch):
    monkeypatch.setattr(live_module, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(live_module, "_SCAN_PATIENCE_SECONDS", 0.05)
    live, awake = LiveConfig(Home(tmp_path), {}, {"discover": False}), threading.Event()
    monkeypatch.setattr(live_module, "build_catalog", lambda *_: awake.wait(30) and live.catalog)

    async def second_request_waits():
        await live.look_for_models()
        await asyncio.sleep(0.01)
        second = asyncio.create_task(live.look_for_models())
        await asyncio.sleep(0)
        awake.set()
        return not second.done()

    assert not asyncio.run(second_request_waits())
