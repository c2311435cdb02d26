import asyncio
import os
import signal

import pytest
import uvloop

from mlxd.daemon.pool.processes.process import Process


def test_a_stopping_process_has_the_shortest_time_that_it_was_given(tmp_path):
    async def stop():
        process = await Process.start(tmp_path)
        os.kill(process.pid, signal.SIGSTOP)
        try:
            process.stop(600)
            await asyncio.sleep(0.1)
            assert not process.killed
            process.stop(0.05)
            process.stop(600)
            await asyncio.sleep(0.2)
            assert process.killed
        finally:
            process.kill("the test is over")
            await process.wait()
        assert not process.killed_from_outside

    uvloop.run(stop())


@pytest.mark.parametrize(("number", "outside"), [(signal.SIGKILL, True), (signal.SIGUSR1, False)])
def test_a_kill_from_outside_is_told_from_any_other_end(tmp_path, number, outside):
    async def end():
        process = await Process.start(tmp_path)
        os.kill(process.pid, number)
        await process.wait()
        return process.killed_from_outside

    assert uvloop.run(end()) == outside
