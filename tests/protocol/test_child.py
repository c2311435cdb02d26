"""A child process stops for each of its reasons, and the next call still works."""

import asyncio
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import psutil
import pytest

from mlxd.protocol.cancellation import run_cancellable
from mlxd.protocol.child.process import ChildFailed, ChildProcess


@pytest.fixture
def child():
    child = ChildProcess(cpu_seconds=30, max_bytes=110_000_000)
    yield child
    child._thread.submit(lambda: child._process and child._kill())


def until(condition):
    while not condition():
        time.sleep(0.01)


def test_results_and_errors_come_from_one_other_process(child):
    pid = child.run(os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        child.run(int, "x")
    assert child.run(print, "a library may print") is None
    assert child.run(bytes.upper, b"a" * 1_000_000) == b"A" * 1_000_000
    assert child.run(os.getpid) == pid != os.getpid()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((exec, "import time; kept = b'a' * 120_000_000; time.sleep(99)", {}), "takes more than 110 MB"),
        ((os._exit, 3), "crashed"),
    ],
)
def test_a_call_that_goes_wrong_ends_only_its_process(child, call, cause):
    pid = child.run(os.getpid)
    with pytest.raises(ChildFailed, match=cause):
        child.run(*call)
    assert not psutil.pid_exists(pid)
    assert child.run(abs, -1) == 1


def test_time_runs_out_even_in_a_call_that_holds_the_gil():
    with pytest.raises(ChildFailed, match=r"takes more than 0\.1 s"):
        ChildProcess(cpu_seconds=0.1, max_bytes=10**9).run(re.match, "(a*)*b", "a" * 99)


def test_memory_that_a_call_keeps_is_given_back(child):
    pid = child.run(os.getpid)
    child.run(exec, "import sys; sys.kept = b'a' * 70_000_000", {})
    assert not psutil.pid_exists(pid)


def test_a_child_that_was_killed_while_idle_is_replaced(child):
    psutil.Process(child.run(os.getpid)).kill()
    assert child.run(abs, -1) == 1


def test_cancelling_ends_a_running_call_and_a_queued_one(child, tmp_path):
    code = f"import time; open({str(tmp_path / 'started')!r}, 'a').write('x'); time.sleep(999)"
    cancelled = threading.Event()
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(run_cancellable, lambda: child.run(exec, code, {}), cancelled) for _ in "ab"]
        until(lambda: (tmp_path / "started").exists() and (tmp_path / "started").read_text())
        cancelled.set()
    assert [type(call.exception()) for call in calls] == [CancelledError] * 2
    assert child.run(abs, -1) == 1
    assert (tmp_path / "started").read_text() == "x"


def test_cancelling_a_task_ends_its_call(child, tmp_path):
    async def leave():
        code = f"import time; open({str(tmp_path / 'started')!r}, 'a'); time.sleep(999)"
        call = asyncio.create_task(child.run_async(exec, code, {}))
        await asyncio.to_thread(until, (tmp_path / "started").exists)
        call.cancel()
        return await child.run_async(abs, -1)

    assert asyncio.run(leave()) == 1


def test_a_busy_child_dies_with_its_parent():
    code = (
        "from mlxd.protocol.child.process import ChildProcess\n"
        "ChildProcess(9, 10**9).run(exec, 'import time; print(1, flush=True); time.sleep(999)', {})"
    )
    with subprocess.Popen([sys.executable, "-P", "-c", code], stderr=subprocess.PIPE) as worker:
        assert worker.stderr.readline() == b"1\n"
        worker.kill()
        assert worker.stderr.read() == b""  # the pipe ends only once the child, which shares it, is gone
