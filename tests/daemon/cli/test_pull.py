"""Downloads, from a stand-in for the Hub on loopback."""

import hashlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from mlxd.daemon.cli.locate import find_on_disk, locate
from support.server import MLXD

COMMIT = "c0ffee00" * 5


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        owner, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        files, status, headers = self.server.repositories.get(f"{owner}/{name}"), 200, {}
        if files is None:
            body, status, headers = b"", 404, {"X-Error-Code": "RepoNotFound"}
        elif rest[:1] == ["resolve"]:
            path = "/".join(rest[2:])
            self.server.asked.set()
            self.server.flowing.wait()
            body, status = files[path], 400 if path in self.server.broken else 200
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        elif rest[:1] == ["tree"]:
            tree = [
                {"type": "file", "path": p, "size": len(data), "oid": COMMIT} for p, data in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": path} for path in files]
            body = json.dumps({"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for header in (*headers.items(), ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(environment, echo_folders):
    model = {file.name: file.read_bytes() for file in echo_folders["qwen3"].iterdir()}
    extras = dict.fromkeys(["original/model.safetensors", "consolidated.safetensors", "model.gguf"], b"x")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories = {"maker/echo": model | extras, "maker/gguf": {"model.gguf": b"x"}}
        server.broken, server.asked, server.flowing = set(), threading.Event(), threading.Event()
        server.flowing.set()
        environment.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_OFFLINE="0")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.flowing.set()
        server.shutdown()


def pull(*arguments):
    return subprocess.run([*MLXD, "pull", *arguments], capture_output=True, text=True)


def test_a_cut_download_is_finished_and_then_needs_no_hub(hub, echo_folders):
    hub.broken = {"model.safetensors"}
    assert "could not be downloaded" in pull("maker/echo").stderr
    assert find_on_disk("maker/echo") is None
    hub.broken = set()
    folder = locate("maker/echo")
    assert {file.name for file in folder.iterdir()} == {file.name for file in echo_folders["qwen3"].iterdir()}
    assert json.loads(pull("maker/echo", "--json").stdout)["folder"] == str(folder.resolve())
    hub.repositories = {}
    assert locate("maker/echo") == folder


def test_stopping_the_server_stops_its_download(hub):
    hub.flowing.clear()
    with subprocess.Popen([*MLXD, "serve", "maker/echo", "--port", "0"]) as serve:
        assert hub.asked.wait(60)
        (download,) = psutil.Process(serve.pid).children()
        serve.terminate()
    assert not download.is_running()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("maker/none", "has no model"), ("maker/gguf", "no safetensors"), ("a/b/c", "OWNER/MODEL")],
)
def test_a_name_that_cannot_be_pulled_says_why(hub, name, cause):
    result = pull(name)
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
