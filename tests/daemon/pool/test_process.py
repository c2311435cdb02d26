import asyncio
import os
import signal

import psutil
import pytest
import uvloop
import zmq

from mlxd.daemon.pool.processes.link import WorkerLink
from mlxd.daemon.pool.processes.process import Process
from support.server import wait_until


def test_a_stopping_process_has_the_shortest_time_that_it_was_given(tmp_path):
    async def stop():
        process = Process(tmp_path)
        os.kill(process.pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        try:
            process.stop(600)
            await asyncio.sleep(0.1)
            assert not process.exited
            process.stop(0.05)
            process.stop(600)
            exit = await asyncio.wait_for(asyncio.shield(process.exit), 30)
        finally:
            process.kill("the test is over")
        assert (exit.cause, exit.killed, exit.from_outside) == ("it did not stop in time", True, False)

    uvloop.run(stop())


@pytest.mark.parametrize(("number", "outside"), [(signal.SIGKILL, True), (signal.SIGUSR1, False)])
def test_a_kill_from_outside_is_told_from_any_other_end(tmp_path, number, outside):
    async def end():
        process = Process(tmp_path)
        os.kill(process.pid, number)
        return (await process.exit).from_outside

    assert uvloop.run(end()) == outside


def test_a_link_is_drained_only_when_its_connection_has_ended(tmp_path):
    async def last_words():
        link, received = WorkerLink(tmp_path), asyncio.Queue()
        link.listen(received.put_nowait)
        with zmq.Context() as context, context.socket(zmq.DEALER) as worker:
            worker.connect(link.endpoint)
            worker.send(b"first")
            await received.get()
            draining = asyncio.create_task(link.drain())
            await asyncio.sleep(0)
            assert not draining.done()
            worker.send(b"last")
        await draining
        link.close()
        return received.get_nowait()

    assert uvloop.run(last_words()) == b"last"


def test_a_command_for_a_process_that_has_just_exited_is_dropped(tmp_path):
    async def send():
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
        process = Process(tmp_path)
        process.kill("the test is over")
        await process.exit
        process.link.send(b"late")  # its worker learns of the exit only in a later turn of the loop
        await asyncio.sleep(0)
        return errors

    assert uvloop.run(send()) == []
