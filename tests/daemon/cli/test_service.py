import json
import os
import plistlib
import pwd
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlxd.daemon.cli.serve import OPTIONS, serve
from mlxd.daemon.home import Home
from mlxd.daemon.service import launchctl
from mlxd.daemon.service.program import needs_permission, upgrade_proof, why_unfit
from support import launchctl as stand_in
from support import nodes
from support.server import MLXD, wait_until

AGENT = f"gui/{os.getuid()}/local.mlxd"
SYSTEM = "system/local.mlxd"


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


class Launchd:
    """The state of the stand-in `launchctl`."""

    def __init__(self, file):
        self.file = file
        file.write_text(json.dumps(stand_in.FRESH))

    def __getitem__(self, key):
        return json.loads(self.file.read_text())[key]

    def set(self, **changes):
        self.file.write_text(json.dumps(json.loads(self.file.read_text()) | changes))

    @property
    def running(self):
        return {name: job for name, job in self["jobs"].items() if "leaving" not in job}


@pytest.fixture(autouse=True)
def launchd(tmp_path, environment, monkeypatch):
    """On a Mac too, no test reaches the real launchctl, sudo or /Library."""
    tools = tmp_path / "bin"
    write_program(tools / "launchctl", f'exec {shlex.join([sys.executable, "-IS", stand_in.__file__])} "$@"')
    write_program(tools / "sudo", 'echo "$1" >>"$LAUNCHCTL_STATE.sudo"; exec "$@"')
    environment.update(PATH=f"{tools}:{environment['PATH']}", LAUNCHCTL_STATE=str(tmp_path / "launchd"))
    monkeypatch.setattr(launchctl, "SYSTEM_JOBS", tmp_path / "LaunchDaemons")
    return Launchd(tmp_path / "launchd")


@pytest.fixture
def install(mlxd, tmp_path):
    program = write_program(tmp_path / "R&D <tools>" / "mlxd", f'exec {shlex.join(MLXD)} "$@"')
    return lambda *arguments, **options: mlxd(
        "service", "install", "--no-wait", "--program", program, *arguments, **options
    )


def printed(mlxd, *arguments):
    return plistlib.loads(mlxd("service", "print", *arguments).stdout_bytes)


def test_the_plist_keeps_awkward_paths_and_carries_the_model_folders(
    mlxd, environment, tmp_path, monkeypatch
):
    model = tmp_path / "Tom & Zoë's <models>"
    model.mkdir()
    monkeypatch.chdir(tmp_path)
    environment.update(
        MLXD_HOME="state & logs", HF_HOME="~/hub cache", HF_TOKEN="secret", MLXD_API_KEY="secret"
    )
    job = printed(mlxd, model.name, "owner/name", "--draft-model", model.name)
    assert job["ProgramArguments"][1:] == ["serve", str(model), "owner/name", "--draft-model", str(model)]
    assert Path(job["ProgramArguments"][0]).is_absolute()
    assert job["EnvironmentVariables"] == {
        "HOME": str(tmp_path / "user"),
        "MLXD_HOME": str(tmp_path / "state & logs"),
        "MLXD_SERVICE": "1",
        "HF_HOME": str(tmp_path / "user/hub cache"),
    }
    assert job["StandardErrorPath"] == str(tmp_path / "state & logs/logs/launchd.log")
    assert (job["KeepAlive"], job["ProcessType"]) == (True, "Interactive")
    assert "UserName" not in job
    assert printed(mlxd, "--system")["UserName"] == pwd.getpwuid(os.getuid()).pw_name


def test_every_option_reaches_the_job(mlxd):
    given = shlex.split(
        "--host :: --port 0 --allow-no-key --memory-budget 24GB --context 99 --max-batch 3 "
        "--idle-timeout never --reasoning-format raw --draft-model a/b --no-speculation --kv-bits 4 "
        "--prefix-cache --no-disk-cache --disk-cache-size 1GB --no-wire-memory --trust-remote-code "
        "--no-read-ahead"
    )
    given += ["--mtp-path", __file__, "--chat-template", __file__, "--adapter", os.path.dirname(__file__)]
    in_the_job = serve.make_context("serve", printed(mlxd, *given)["ProgramArguments"][2:]).params
    assert in_the_job == serve.make_context("serve", given).params
    assert all(in_the_job[option.name] is not None for option in OPTIONS)


def test_a_node_s_job_takes_only_a_node_s_options_and_needs_a_key(mlxd, install, launchd):
    job = printed(mlxd, "--node", "--host", "127.0.0.2", "--memory-budget", "9GB")
    assert job["ProgramArguments"][1:] == ["node", "--host", "127.0.0.2", "--memory-budget", "9GB"]
    assert "A node takes only" in mlxd("service", "print", "--node", "--kv-bits", 4, status=2).stderr
    assert "node_key is not set" in install("--node", status=1).stderr
    assert launchd["jobs"] == {}


def test_a_job_that_reaches_other_macs_is_a_system_job(mlxd, install, launchd, echo_folders):
    """An agent would need the Local Network permission."""
    home = Home.find()
    home.create()
    home.config.write_text(nodes.config())
    install()
    assert list(launchd.running) == [AGENT]
    install("--node")
    assert list(launchd.running) == [SYSTEM]
    assert "Local Network" in install("--node", "--agent").stderr
    assert list(launchd.running) == [AGENT]
    home.config.write_text(nodes.config(nodes.table("big", echo_folders["qwen3"], nodes=["127.0.0.1"])))
    assert "UserName" in printed(mlxd)
    install()
    assert list(launchd.running) == [SYSTEM]


def test_a_name_that_xml_cannot_hold_is_refused(mlxd):
    assert "property list" in mlxd("service", "print", "a\x01b", status=1).stderr


def test_install_is_repeatable_through_the_races(install, launchd):
    launchd.set(disabled=[AGENT], busy=1)
    install("--port", 1111)
    launchd.set(busy=2)
    install("--port", 2222)
    assert list(launchd.running) == [AGENT]
    job = launchd.running[AGENT]["plist"]
    assert job["ProgramArguments"][1:] == ["serve", "--port", "2222"]
    assert Path(job["StandardErrorPath"]).exists()


def test_start_stop_restart_status_and_uninstall(mlxd, install, launchd):
    def status(expected):
        return json.loads(mlxd("service", "status", "--json", status=expected).stdout)

    assert status(3)["installed"] is None
    assert "not installed" in mlxd("service", "start", status=1).stderr
    install()
    mlxd("service", "start", "--no-wait")
    assert status(0)["pid"] == 1001
    mlxd("service", "restart", "--no-wait")
    assert "1002" in mlxd("service", "status").stdout
    for _ in range(2):
        mlxd("service", "stop")
    assert (status(3)["installed"], launchd.running) == ("agent", {})
    mlxd("service", "start", "--no-wait")
    assert status(0)["pid"] == 1003
    for _ in range(2):
        mlxd("service", "uninstall")
    assert (launchctl.AGENT.plist.exists(), launchd.running) == (False, {})


def test_start_outlasts_a_job_that_is_still_leaving(mlxd, install, launchd):
    install()
    launchd.set(jobs={AGENT: launchd["jobs"][AGENT] | {"leaving": 4}})
    mlxd("service", "start", "--no-wait")
    assert launchd.running[AGENT]["pid"] == 1002


def test_a_job_that_never_loads_or_never_leaves_is_reported(mlxd, install, launchd, monkeypatch):
    install()
    monkeypatch.setattr(launchctl, "START_SECONDS", 0.1)
    launchd.set(linger=0, settle=1000)
    assert "Input/output error" in mlxd("service", "restart", "--no-wait", status=1).stderr
    monkeypatch.setattr(launchctl, "STOP_SECONDS", 0.1)
    launchd.set(jobs={AGENT: {"pid": 1, "leaving": 1000}})
    assert "has not stopped" in mlxd("service", "stop", status=1).stderr


def test_without_a_login_the_system_job_is_offered_and_replaces_the_agent(install, launchd, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 501)
    launchd.set(gui=False)
    assert "--system" in install(status=1).stderr
    assert not launchd.file.with_suffix(".sudo").exists()
    install("--system")
    assert (list(launchd.running), launchctl.installed()) == ([SYSTEM], launchctl.SYSTEM)
    assert {"install", "launchctl"} <= set(launchd.file.with_suffix(".sudo").read_text().split())
    launchd.set(gui=True)
    install()
    assert (list(launchd.running), launchctl.SYSTEM.plist.exists()) == ([AGENT], False)


def test_install_under_sudo_is_refused(install, environment, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    environment["SUDO_USER"] = "someone"
    assert "without sudo" in install("--system", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["--host", "0.0.0.0"], "API key"), (["./missing"], "no folder")]
)
def test_a_job_that_could_not_run_leaves_the_old_one_in_place(install, launchd, arguments, cause):
    install()
    assert cause in install(*arguments, status=1).stderr
    assert launchd.running[AGENT]["pid"] == 1001


def test_install_refuses_a_program_in_a_cache(mlxd, launchd, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(write_program(Path.home() / ".cache/uv/x/bin/mlxd", ""))])
    assert "cache" in mlxd("service", "install", status=1).stderr
    assert launchd["jobs"] == {}


def test_program_paths():
    cellar = Path("/opt/homebrew/Cellar/mlxd/HEAD-1a2b/libexec/bin/mlxd")
    assert upgrade_proof(cellar) == Path("/opt/homebrew/opt/mlxd/libexec/bin/mlxd")
    assert upgrade_proof(Path("/opt/homebrew/bin/mlxd")) == Path("/opt/homebrew/bin/mlxd")
    assert why_unfit(Path("/bin/sh")) is None
    assert "not a program" in why_unfit(cellar)


def test_install_warns_of_folders_that_macos_hides(install, echo_folders):
    model = shutil.copytree(echo_folders["qwen3"], Path.home() / "Downloads/model")
    assert f"macOS may hide {model}" in install(model).stderr
    assert needs_permission(Path("/Volumes/disk/model"))
    assert not needs_permission(Path.home() / "models")


def test_the_job_runs_with_only_what_its_plist_gives_it(mlxd, install, launchd, environment, echo_folders):
    environment["OMLX_MODEL_DIR"] = str(echo_folders["qwen3"].parent)
    install("--port", 0)
    job = launchd.running[AGENT]["plist"]
    variables = job["EnvironmentVariables"] | {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}
    with open(job["StandardErrorPath"], "ab") as output:
        output.write(b"an old complaint\n" * 100_000)
        output.flush()
        daemon = subprocess.Popen(job["ProgramArguments"], env=variables, cwd="/", stderr=output)
    try:
        url = wait_until(Home.find().running_url)
        assert url in mlxd("service", "start").stdout
        offered = json.loads(mlxd("list", "--json", "--url", url).stdout)
        assert {model["name"] for model in offered} == set(echo_folders)
        launchd.set(jobs={})  # now it is a daemon that launchd knows nothing of
        assert "cannot start beside it" in install(status=1).stderr
    finally:
        daemon.terminate()
        assert daemon.wait(job["ExitTimeOut"]) == 0
    assert Path(job["StandardErrorPath"]).read_text() == ""
    environment["MLXD_HOME"] += "-of-another-shell"
    assert "serving 4 models" in subprocess.check_output([*MLXD, "service", "logs"], text=True)


def test_doctor_finds_a_job_whose_program_is_gone(mlxd, install, launchd):
    install()
    Path(launchd.running[AGENT]["plist"]["ProgramArguments"][0]).unlink()
    Home.find().config.write_text("port = 0")
    assert "is gone" in mlxd("doctor", status=1).stdout


@pytest.mark.parametrize("verb", ["install", "uninstall", "start", "stop", "restart", "status", "logs"])
def test_without_launchd_each_command_names_systemd(mlxd, environment, verb):
    environment["PATH"] = os.devnull
    assert "ctl --user" in mlxd("service", verb, status=1).stderr
    assert printed(mlxd)["Label"] == "local.mlxd"
