"""Pulling and deleting over HTTP, and who may."""

import http.client
import json
import socket
from contextlib import closing

import ollama
import psutil
import pytest

from support.hub import Hub
from support.server import Server, wait_until


@pytest.fixture(scope="module")
def hub(echo_folders):
    with Hub(echo_folders["qwen3"]) as hub:
        yield hub


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub, echo_folders):
    """It was started with a model, so it discovers no others."""
    with Server(tmp_path_factory.mktemp("library"), echo_folders["qwen3"], env=hub.environment) as server:
        offered(server)  # waits for the load
        yield server


def offered(server):
    return [model["id"] for model in server.get("/v1/models").json()["data"]]


def stored(server, pattern):
    """Only the Hub's cache is walked, as folders come and go in the server's own home."""
    return list((server.home.parent / "user/.cache/huggingface").rglob(pattern))


def delete(server, name, headers=None):
    return server.request("DELETE", "/api/delete", json.dumps({"model": name}).encode(), headers)


def test_ollamas_client_pulls_uses_and_deletes_a_model(server, hub, scripter):
    client, messages = (
        ollama.Client(server.url),
        [{"role": "user", "content": scripter().message("Hi<|im_end|>")}],
    )
    with pytest.raises(ollama.ResponseError, match="not found"):
        client.chat("maker/echo", messages)
    assert hub.fetched == []

    *progress, last = client.pull("hf.co/maker/echo", stream=True)
    assert last.status == "success"
    assert progress[-1].completed == progress[-1].total > 380_000
    assert client.chat("maker/echo", messages).message.content == "Hi"
    workers = len(server.workers())

    assert "deleted whole" in delete(server, "hf.co/maker/echo:Q4_K_M").text
    client.create("maker/echo", from_="maker/echo", system="Be brief.")  # its table must go with it
    assert client.delete("maker/echo").status == "success"
    assert server.get("/health").json()["status"] == "ok"
    assert "maker/echo" not in offered(server)
    wait_until(lambda: len(server.workers()) == workers - 1)  # the spare that waited for it leaves too
    assert not stored(server, "*maker--echo*") + list((server.home / "cache").rglob("*.kv"))
    assert delete(server, "maker/echo").status == 404


def test_a_variant_is_chosen_repaired_and_deleted(server, hub):
    def pull(name, **options):
        return server.post("/api/pull", {"model": name} | options).text

    assert "maker/variants/4bit was chosen" in pull("maker/variants")
    assert {"maker/variants", "maker/variants/4bit"} <= {*offered(server)}
    fetched = len(hub.fetched)
    assert (json.loads(pull("maker/variants/4bit")), len(hub.fetched)) == ({"status": "success"}, fetched)
    (weights,) = stored(server, "4bit/model.safetensors")
    published = weights.read_bytes()
    weights.write_bytes(published[:-9] + b"123456789")
    assert "Repaired" in pull("maker/variants/4bit")
    assert weights.read_bytes() == published
    assert json.loads(pull("maker/variants/4bit")) == {"status": "success"}
    assert delete(server, "maker/variants/4bit").status == 200
    assert not stored(server, "*maker--variants*")
    assert not [name for name in offered(server) if "variants" in name]


def test_a_fallback_does_not_make_a_pull_succeed(server):
    server.write_config(f"fallback = {json.dumps(offered(server)[0])}")
    assert server.post("/admin/reload").status == 200
    refusal = server.post("/api/pull", {"model": "llama3:8b"})
    assert (refusal.status, "is an Ollama name" in refusal.text) == (404, True)
    assert server.post("/api/pull", {"model": "llama3:8b"}, {"Via": "1.1 proxy"}).status == 403
    server.write_config("# defaults")
    assert server.post("/admin/reload").status == 200


def test_what_would_not_load_is_refused_and_a_failure_ends_the_stream(server, hub):
    refusal = server.post("/api/pull", {"model": "mlx/Qwen3-8B-alien"})
    assert (refusal.status, "force" in refusal.json()["error"]) == (400, True)
    hub.broken = {"model.safetensors"}
    lines = server.post("/api/pull", {"model": "mlx/Qwen3-8B-alien", "force": True}).text.splitlines()
    hub.broken = set()
    assert "could not be downloaded" in json.loads(lines[-1])["error"]


def test_a_download_stops_when_its_client_leaves(server, hub):
    hub.flowing.clear()
    body = {"model": "mlx/Qwen3-8B-4bit"}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/api/pull", json.dumps(body))
        with connection.getresponse() as response:
            assert json.loads(response.readline())["total"]
            wait_until(lambda: stored(server, "*.incomplete"))
            children = psutil.Process(server.process.pid).children()
            (download,) = [child for child in children if "mlxd.daemon.library" in child.cmdline()]
            assert server.post("/api/pull", body).status == delete(server, body["model"]).status == 429
    wait_until(lambda: not download.is_running())
    wait_until(lambda: not stored(server, "*.incomplete"))
    hub.flowing.set()
    wait_until(lambda: delete(server, body["model"]).status == 200)


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Forwarded-For": "127.0.0.1"},
        {"Forwarded": "for=127.0.0.1"},
        {"Via": "1.1 proxy"},
        {"X-Real-IP": "127.0.0.1"},
        {"Host": "localhost:1"},
        {"Host": "host.docker.internal:PORT"},
        {"Origin": "http://localhost:1"},
        {"Origin": "file://"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_only_a_direct_caller_on_this_machine_may(server, hub, echo_folders, headers):
    headers = {name: value.replace("PORT", str(server.port)) for name, value in headers.items()}
    fetched = len(hub.fetched)
    assert server.post("/api/pull", {"model": "maker/echo"}, headers).status == 403
    assert delete(server, "maker/echo", headers).status == 403
    folder = {"model": "other", "folder": str(echo_folders["gemma4"])}
    assert server.post("/admin/load", folder, headers).status == 403
    assert len(hub.fetched) == fetched
    assert server.post("/api/pull", {"model": offered(server)[0]}, headers).json() == {"status": "success"}


def test_a_proxy_that_adds_no_header_is_known_by_its_old_http(server):
    with socket.create_connection(("127.0.0.1", server.port)) as proxy:
        head = f"DELETE /api/delete HTTP/1.0\r\nHost: 127.0.0.1:{server.port}\r\nContent-Length: 13"
        proxy.sendall(head.encode() + b'\r\n\r\n{"model":"x"}')
        assert b" 403 " in proxy.recv(100)


@pytest.mark.parametrize(("allowed", "statuses"), [("anyone", [404, 404, 403]), ("nobody", [403, 403, 403])])
def test_the_config_can_widen_or_close_it(server, allowed, statuses):
    def reload(value):
        server.write_config(f'manage_models = "{value}"')
        assert server.post("/admin/reload").status == 200

    reload(allowed)
    callers = [{}, {"Via": "1.1 proxy"}, {"Origin": "http://localhost:1"}]
    assert [delete(server, "none", headers).status for headers in callers] == statuses
    # A path is for the server's own user in every case. This one holds no model, so nothing is loaded.
    folder = {"model": "other", "folder": str(server.home)}
    keys = [{}, {"X-Owner-Key": "é"}, {"X-Owner-Key": (server.home / "owner.key").read_text()}]
    assert [server.post("/admin/load", folder, key).status for key in keys] == [403, 403, 400]
    reload("local")


def test_the_owner_loads_another_model_that_is_on_disk(server, echo_folders):
    folder = server.home.parent / "user/.lmstudio/models/maker/other"
    folder.parent.mkdir(parents=True)
    folder.symlink_to(echo_folders["qwen3"])
    assert server.post("/v1/completions", {"model": "maker/other", "prompt": "a"}).status == 404
    assert server.post("/admin/load", {"model": "maker/other"}).json()["state"] == "ready"
    assert "maker/other" in offered(server)
    key = {"X-Owner-Key": (server.home / "owner.key").read_text()}
    again = {"model": "maker/other:latest", "folder": str(folder)}
    assert server.post("/admin/load", again, key).json()["name"] == "maker/other"
    assert "did you mean 'maker/other'" in server.post("/admin/load", {"model": "maker/otter"}).text
