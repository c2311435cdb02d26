import asyncio
import os

import psutil

from mlxd.daemon import mac
from support.server import wait_until


def stand_in(tmp_path, monkeypatch, name, then=""):
    """Puts a program on PATH that notes its process id and arguments, and returns the reader of the notes."""
    notes = tmp_path / "notes"
    notes.touch()
    (tmp_path / name).write_text(f'#!/bin/sh\necho $$ "$@" >>"{notes}"\n{then}\n')
    (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(mac, "ON_MAC", True)
    return lambda: [line.split(" ", 1) for line in notes.read_text().splitlines()]


def test_the_mac_stays_awake_until_the_last_request_has_ended(tmp_path, monkeypatch):
    calls = stand_in(tmp_path, monkeypatch, "caffeinate", then="exec sleep 100")

    async def requests():
        awake = mac.StayAwake(linger_seconds=0)
        with awake:
            pass
        with awake:
            with awake:
                pass
            await asyncio.sleep(0.01)
            ((pid, arguments),) = wait_until(calls)
            assert arguments == f"-i -w {os.getpid()}"
            assert psutil.pid_exists(int(pid))
        await asyncio.sleep(0.01)
        assert not psutil.pid_exists(int(pid))

    asyncio.run(requests())


def test_a_folder_is_excluded_from_time_machine(tmp_path, monkeypatch):
    calls = stand_in(tmp_path, monkeypatch, "tmutil")
    mac.exclude_from_backups(tmp_path / "my cache")
    assert wait_until(calls)[0][1] == f"addexclusion {tmp_path / 'my cache'}"
