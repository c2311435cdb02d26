"""How the daemon starts and stops."""

import fcntl
import os
import plistlib
import signal
import stat
import subprocess
import sys
import threading

import psutil
import pytest

from mlxd.daemon.catalog.live import LiveConfig
from mlxd.daemon.config.schema import Config
from mlxd.daemon.home import Home, StartError
from mlxd.daemon.server import drain_seconds
from mlxd.daemon.service.job import build_plist
from support.recital import Listener, recital
from support.server import MLXD, Server, is_gone, scratch_environment, wait_until


def failed_start(root, *arguments, port=0):
    command = [*MLXD, "serve", *map(str, arguments), "--port", str(port)]
    result = subprocess.run(
        command, env=scratch_environment(root), capture_output=True, text=True, timeout=90
    )
    assert result.returncode == 1
    return " ".join(result.stderr.split())


def test_the_daemon_imports_nothing_heavy():
    code = "import sys, mlxd.daemon.server; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split())
    assert not modules & {"mlx", "numpy", "tokenizers", "transformers", "huggingface_hub"}


def test_a_second_daemon_says_so_and_exits(tmp_path):
    with Server(tmp_path) as server:
        assert Home(server.home).running_url() == server.url
        assert "another mlxd is already running" in failed_start(tmp_path)
        assert "already in use" in failed_start(tmp_path / "other", port=server.port)
        assert server.get("/health").status == 200
    assert Home(server.home).running_url() is None


def test_a_slow_reader_of_the_address_is_not_taken_for_a_daemon(tmp_path):
    home = Home(tmp_path)
    home.lock.write_text("http://the-last-daemon")
    fcntl.flock(reader := home.lock.open(), fcntl.LOCK_SH)
    threading.Timer(0.2, reader.close).start()
    with home.claim():
        assert home.running_url() == ""


def test_listening_beyond_loopback_needs_a_key(tmp_path):
    with pytest.raises(StartError, match="needs an API key"):
        LiveConfig(Home(tmp_path), {}, {"host": "0.0.0.0"})


def test_a_lone_model_that_does_not_load_ends_the_daemon(tmp_path, echo_folders):
    assert "cannot be loaded" in failed_start(tmp_path, echo_folders["qwen3"], "--memory-budget", "100kB")


def test_the_drain_ends_before_launchd_loses_patience(tmp_path, monkeypatch):
    config, job = Config(drain_timeout="5m"), plistlib.loads(build_plist([], Home(tmp_path), system=False))
    assert drain_seconds(config) == 300
    for name, value in job["EnvironmentVariables"].items():
        monkeypatch.setenv(name, value)
    assert drain_seconds(config) + 10 < job["ExitTimeOut"]


def test_the_log_rotates(tmp_path):
    code = (
        "import logging, sys; from mlxd.daemon.logs import start_logging; start_logging(sys.argv[1])\n"
        "for number in range(70): logging.info('%s line %d', 'x' * 1_000_000, number)"
    )
    command = [sys.executable, "-P", "-c", code, tmp_path / "mlxd.log"]
    result = subprocess.run(command, env=os.environ | {"MLXD_SERVICE": "1"}, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")  # launchd would keep that for ever
    assert [file.stat().st_size <= 10e6 for file in tmp_path.iterdir()] == [True] * 5
    assert (tmp_path / "mlxd.log").read_text().endswith("line 69\n")


def test_sigterm_lets_replies_finish_and_leaves_only_private_files(tmp_path, echo_folders):
    name = str(echo_folders["qwen3"])
    config = 'drain_timeout = "1h"\nhang_timeout = "1h"'
    with Server(tmp_path / ("long name & more " * 8), name, config=config) as server:
        (server.home / "config.toml").chmod(0o600)  # the one file that the server did not make
        assert [model["id"] for model in server.get("/v1/models").json()["data"]] == [name]
        (worker,) = server.workers()
        assert server.workers(spare=True) == [worker]  # every model is loaded
        assert len(worker.cmdline()[-1].removeprefix("ipc://").encode()) <= 103
        assert not os.path.exists(worker.cmdline()[-1].removeprefix("ipc://"))
        assert psutil.Process(server.process.pid).memory_info().rss < 100e6
        body, text = recital(name, 300)
        endless = Listener(server, recital(name, 30_000)[0] | {"speculation": False})  # so that it lasts
        short = Listener(server, body)
        endless.read(1)
        short.read(1)
        worker.suspend()
        server.process.terminate()
        wait_until(lambda: server.get("/health").json()["status"] == "stopping")
        assert server.post("/v1/completions", body).status == 503
        worker.resume()
        assert short.read() == text
        server.process.send_signal(signal.SIGINT)  # a second signal ends the wait
        endless.read()
        assert "stopping" in endless.error
        assert server.process.wait(30) == 0
    assert is_gone(worker)
    assert not [path for path in server.home.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077]
    log = (server.home / "logs/mlxd.log").read_text()
    assert log.count("generate id=") == 3
    assert body["prompt"][:20] not in log


def test_no_worker_outlives_a_killed_daemon(tmp_path, echo_folders):
    with Server(tmp_path, echo_folders["qwen3"]) as server:
        (worker,) = wait_until(lambda: server.workers(spare=True))
        server.process.kill()
        assert wait_until(lambda: is_gone(worker), 20)


def test_after_an_upgrade_the_daemon_exits_to_be_restarted(tmp_path, echo_folders):
    (site := tmp_path / "site").mkdir()
    config = f'models.a.model = "{echo_folders["qwen3"]}"'
    with Server(tmp_path, config=config, env={"PYTHONPATH": str(site)}) as server:
        wait_until(lambda: server.workers(spare=True) and not any((server.home / "sockets").iterdir()))
        (site / "mlxd-99.0.dist-info").mkdir()
        (site / "mlxd-99.0.dist-info/METADATA").write_text("Name: mlxd\nVersion: 99.0\n")
        response = server.post("/v1/completions", recital("a", 1)[0])
        assert (response.status, server.process.wait(30)) == (503, 1)
        assert "upgraded" in response.text
        assert "99.0" in server.output()
