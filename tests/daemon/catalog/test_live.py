import asyncio
import os
import threading
import time
from contextlib import suppress

import pytest

from mlxd.daemon.catalog import deadline
from mlxd.daemon.catalog import live as live_module
from mlxd.daemon.catalog.live import LiveConfig
from mlxd.daemon.config.file import ConfigError
from mlxd.daemon.home import Home
from support.server import wait_until

KEYED = '# Mine.\ndiscover = false\napi_keys = ["one"]\nmax_queue = 5\n'


@pytest.fixture
def live(tmp_path):
    Home(tmp_path).config.write_text(KEYED)
    return LiveConfig(Home(tmp_path), {}, {})


def test_a_disk_that_does_not_answer_delays_one_request_and_no_change_of_keys(live, monkeypatch):
    for name, seconds in (("_FRESH", 0), ("_SCAN_PATIENCE", 0.05), ("_RESCAN_PATIENCE", 0.05)):
        monkeypatch.setattr(live_module, f"{name}_SECONDS", seconds)
    awake = threading.Event()
    monkeypatch.setattr(live_module, "build_catalog", lambda *_: awake.wait(30) and live.catalog)

    async def second_request_waits():
        await live.look_for_models()
        await asyncio.sleep(0.01)
        second = asyncio.create_task(live.look_for_models())
        await asyncio.sleep(0)
        waits = not second.done()
        live.home.config.write_text(KEYED.replace("one", "two"))
        await live.reload()
        assert live.config.api_keys == ["two"]
        awake.set()
        return waits

    assert not asyncio.run(second_request_waits())


def test_a_folder_that_blocks_its_reader_is_that_model_s_fault_alone(tmp_path, echo_folders, monkeypatch):
    (tmp_path / "stuck").mkdir()
    os.mkfifo(pipe := tmp_path / "stuck/config.json")
    tables = f'models.stuck.model = "./stuck"\nmodels.fine.model = "{echo_folders["qwen3"]}"'
    Home(tmp_path).config.write_text(f"discover = false\n{tables}")
    writers = []

    def wait_until_done_or_stuck(reads, _seconds):
        """The deadline passes when a read is in the pipe, and only once: it is not waited for again."""
        while not reads[0].done():
            with suppress(OSError):  # the pipe has no reader yet
                if not writers:
                    return writers.append(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
            time.sleep(0.01)
        return None

    monkeypatch.setattr(deadline, "wait", wait_until_done_or_stuck)
    monkeypatch.setattr(live_module, "_RESCAN_PATIENCE_SECONDS", 1000)
    live = LiveConfig(Home(tmp_path), {}, {})
    asyncio.run(live.rescan())
    assert (list(live.catalog.models), "does not answer" in live.catalog.missing["stuck"]) == (["fine"], True)
    os.close(writers[0])


def test_no_part_of_a_file_that_is_being_saved_drops_the_keys(live, monkeypatch):
    monkeypatch.setattr(live_module, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(live_module, "_UNLOCK_SECONDS", 60)

    async def save_slowly():
        watching = asyncio.create_task(live.watch())
        for length in range(len(KEYED) + 1):
            live.home.config.write_text(KEYED.replace("5", "7")[:length])
            await asyncio.sleep(0.01)
            assert live.config.api_keys == ["one"]
        await asyncio.to_thread(wait_until, lambda: live.config.max_queue == 7)
        watching.cancel()

    asyncio.run(save_slowly())


def test_the_text_that_is_checked_for_keys_is_the_one_that_takes_effect(live, monkeypatch):
    texts = iter(["", "discover = false"])  # a save gets further between any two reads
    live.home.config.write_text("")
    monkeypatch.setattr(live_module, "read_text", lambda home: next(texts))
    for cause in ("missing or empty", "has just lost its API keys"):
        with pytest.raises(ConfigError, match=cause):
            asyncio.run(live.catch_up())
        assert live.config.api_keys == ["one"]


def test_only_a_file_with_something_in_it_drops_the_keys_and_the_log_says_so(live, caplog):
    for spoil in (lambda file: file.write_text("\ufeff \n"), lambda file: file.unlink()):
        spoil(live.home.config)
        with pytest.raises(ConfigError, match="missing or empty"):
            asyncio.run(live.reload())
        assert live.config.api_keys == ["one"]
    live.home.config.write_text("discover = false")
    asyncio.run(live.reload())
    assert (live.config.api_keys, live.error) == ([], None)
    assert "the last API key was removed" in caplog.text


def test_a_key_is_revoked_by_a_copy_that_keeps_the_file_s_size_and_times(live, monkeypatch):
    monkeypatch.setattr(live_module, "_POLL_SECONDS", 0.01)
    before = live.home.config.stat()

    async def copy():
        watching = asyncio.create_task(live.watch())
        await asyncio.sleep(0.05)
        live.home.config.write_text(KEYED.replace("one", "two"))
        os.utime(live.home.config, ns=(before.st_atime_ns, before.st_mtime_ns))
        await asyncio.to_thread(wait_until, lambda: live.config.api_keys == ["two"])
        watching.cancel()

    asyncio.run(copy())
