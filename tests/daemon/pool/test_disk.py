"""Models whose files come, go and change under a real daemon."""

import json
import os
import shutil
import signal

import psutil
import pytest

from mlxd.daemon.cli.client import Daemon
from support.recital import Listener, recital
from support.server import Server, is_gone, suspended, wait_until

CONFIG = """
api_keys = ["key"]
model_folders = ["disk"]
defaults = { speculation = false, disk_cache = false }
models.away.model = "./away"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, echo_folders):
    root = tmp_path_factory.mktemp("disk")
    shutil.copytree(echo_folders["qwen3"], root / "mlxd/disk/found")
    with Server(root, config=CONFIG, api_key="key") as server:
        yield server


def ask(server, model):
    body, text = recital(model, 5)
    response = server.post("/v1/completions", body)
    assert response.status != 200 or response.json()["choices"][0]["text"] == text
    return response


def offered(server):
    return {model["id"] for model in server.get("/v1/models").json()["data"]}


def test_a_missing_model_is_its_own_fault_alone_and_comes_back_by_itself(server, echo_folders):
    response = ask(server, "away")
    assert (response.status, "away is missing" in response.text) == (503, True)
    assert (offered(server), server.get("/health").json()["status"]) == ({"found"}, "degraded")
    server.write_config(CONFIG.replace('"key"', '"new"'))
    wait_until(lambda: server.get("/v1/models").status == 401)
    server.write_config(CONFIG)
    wait_until(lambda: server.get("/v1/models").status == 200)
    shutil.copytree(echo_folders["qwen3"], server.home / "away")
    wait_until(lambda: server.get("/health").json()["status"] == "ok")
    assert offered(server) == {"away", "found"}


def test_the_models_of_an_unplugged_disk_are_expected_back(server):
    (server.home / "disk").rename(server.home / "unplugged")
    response = ask(server, "found")
    assert (response.status, "disk cannot be read" in response.text) == (503, True)
    (server.home / "unplugged").rename(server.home / "disk")
    wait_until(lambda: "found" in offered(server))


def test_moving_the_config_leaves_the_keys_in_force(server):
    (server.home / "config.toml").unlink()
    wait_until(lambda: "missing or empty" in (server.status().get("config_error") or ""))
    assert server.get("/v1/models", {"Authorization": ""}).status == 401
    server.write_config(CONFIG)


def test_list_and_doctor_say_why_a_model_is_not_offered(server, echo_folders):
    folder = shutil.copytree(echo_folders["qwen3"], server.home / "strange")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "qwen99"}))
    folder.rename(server.home / "disk/strange")  # a model that a scan has seen working is expected back
    wait_until(lambda: "qwen99" in ask(server, "strange").text)
    assert "strange" not in offered(server)
    for command in ("list", "doctor"):
        result = server.run(command)
        assert "strange is not offered: the installed mlx-lm" in result.output


def test_a_folder_that_vanishes_during_a_load_is_named_and_sockets_may_be_removed(server):
    """The folder is back before the daemon looks, so only the worker can tell what happened."""
    folder, daemon = server.home / "disk/found", psutil.Process(server.process.pid)
    server.spare()  # one that has yet to connect would lose its address
    shutil.rmtree(server.home / "sockets")
    assert ask(server, "away").status == 200
    with suspended(spare := server.spare()):
        listener = Listener(server, recital("found", 1)[0])
        wait_until(lambda: server.card("found")["pid"] == spare.pid)
        # One thread writes to all workers in turn, so after this the `Load` has left the daemon too.
        assert ask(server, "away").status == 200
        with suspended(daemon):
            folder.rename(server.home / "elsewhere")
            spare.resume()
            wait_until(lambda: is_gone(spare))
            (server.home / "elsewhere").rename(folder)
    listener.read()
    assert listener.error == f"found cannot be loaded: the folder {folder} is missing"


def test_a_reply_does_not_resume_on_other_weights(server):
    body, text = recital("away", 30_000)
    listener = Listener(server, body)
    listener.read(1)
    worker = psutil.Process(server.card("away")["pid"])
    worker.suspend()
    weights = server.home / "away/model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\x80?")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    worker.send_signal(signal.SIGKILL)
    assert text.startswith(listener.read())
    assert (listener.finish, "were replaced" in listener.error) == (None, True)


@pytest.fixture(scope="module")
def pulled(tmp_path_factory, echo_folders):
    """A server that was started on a downloaded model's name. Its `pull` adds a revision."""
    root = tmp_path_factory.mktemp("pulled")
    repository = root / "user/.cache/huggingface/hub/models--org--name"

    def pull(revision):
        shutil.copytree(echo_folders["qwen3"], repository / "snapshots" / revision)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(revision)

    pull("old")
    with Server(root, "org/name", root / "unplugged") as server:
        server.pull, server.repository = pull, repository
        yield server


def test_a_name_follows_a_newer_revision_once_the_old_one_is_pruned(pulled):
    assert offered(pulled) == {"org/name"}
    pulled.post("/admin/unload", {"model": "org/name"})
    pulled.pull("new")
    shutil.rmtree(pulled.repository / "snapshots/old")
    assert ask(pulled, "org/name").status == 200
    assert pulled.card("org/name")["folder"].endswith("new")


def test_rm_unloads_a_worker_once_however_many_names_share_it(pulled, monkeypatch):
    pulled.write_config('[models.terse]\nmodel = "org/name"\naliases = ["brief"]')
    assert pulled.post("/admin/reload").status == 200
    worker = psutil.Process(pulled.post("/admin/load", {"model": "brief"}).json()["pid"])
    assert [card["pid"] for card in pulled.status()["models"]].count(worker.pid) == 3
    paths, post = [], Daemon.post
    monkeypatch.setattr(Daemon, "post", lambda self, path, body: paths.append(path) or post(self, path, body))
    result = pulled.run("rm", "--yes", "org/name")
    assert (result.exit_code, paths.count("/admin/unload")) == (0, 1), result.output
    assert is_gone(worker) and not pulled.repository.exists()
