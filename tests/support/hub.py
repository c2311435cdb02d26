"""A stand-in for Hugging Face on loopback, with as much of its API as searching and downloading use."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

COMMIT = "c0ffee00" * 5


def _marked(weights: bytes, mark: str) -> bytes:
    """The same model, in a file of its own: only the lowest bits of its last value differ."""
    return weights[:-4] + hashlib.sha1(mark.encode()).digest()[:1] + weights[-3:]


def _entry(path: str, data: bytes) -> dict:
    """As on the Hub, weights are in LFS under their SHA-256, and other files in git under its id."""
    entry = {"type": "file", "path": path, "size": len(data)}
    if not path.endswith(".safetensors"):
        return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | {"oid": COMMIT, "lfs": lfs}


class Hub(ThreadingHTTPServer):
    """It has one model under several names. `environment` points a process at it."""

    request_queue_size = 64  # a download opens more connections at once than the default lets wait

    def __init__(self, model_folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        model = {file.name: file.read_bytes() for file in model_folder.iterdir()}
        extras = dict.fromkeys(["original/model.safetensors", "consolidated.safetensors", "model.gguf"], b"x")
        alien = json.dumps(json.loads(model["config.json"]) | {"model_type": "alien"}).encode()
        self.repositories = {
            "maker/echo": model | extras,
            "maker/Qwen3-8B-GGUF": {"model.gguf": b"x"},
            "mlx/Qwen3-8B-4bit": model,
            "mlx/Qwen3-8B-huge": model,
            "mlx/Qwen3-8B-alien": model | {"config.json": alien},
            "mlx/Qwen3-1.8B-4bit": model,
            "mlx/Qwen3.5-8B-4bit": model,
            "mlx/gemma-3-4b-it-4bit": model,
        }
        variants = ("bf16", "8bit", "4bit", "2-bit")
        self.repositories["maker/variants"] = {"config.json": model["config.json"]} | {
            f"{variant}/{path}": _marked(data, variant) if path == "model.safetensors" else data
            for variant in variants
            for path, data in model.items()
        }
        self.repositories["maker/both"] = self.repositories["maker/variants"] | model
        self.environment = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_OFFLINE": "0"}
        self.commit = COMMIT
        self.broken: set[str] = set()  # files and repositories that are refused
        self.fetched: list[str] = []
        self.asked = threading.Event()  # for weights
        self.flowing = threading.Event()  # while it is clear, weights stop before their end
        self.flowing.set()
        self.hanging = ""  # while `flowing` is clear, a path that holds this gets no answer at all

    def __enter__(self) -> "Hub":
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_) -> None:
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def search(self, query: dict[str, list[str]]) -> list[dict]:
        """Only the repositories of `mlx` have its tag, and the earlier have more downloads."""
        words, owner = query["search"][0].lower().split(), query["filter"][0]
        return [
            {"id": name, "downloads": 1000 - rank, "config": json.loads(files["config.json"])}
            for rank, (name, files) in enumerate(self.repositories.items())
            if name.startswith(f"{owner}/") and all(word in name.lower() for word in words)
        ][::-1]


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self):
        self.server.fetched.append(self.path)  # first, as the headers may be all that the client waits for
        body = self.do_HEAD()
        with suppress(ConnectionError):
            self.wfile.write(body[:-1])
            if self.path.endswith(".safetensors"):
                self.server.asked.set()
                self.server.flowing.wait()
            self.wfile.write(body[-1:])

    def do_HEAD(self):
        address = urlsplit(self.path)
        parts = address.path.removeprefix("/api/models").strip("/").split("/")
        name, rest = "/".join(parts[:2]), parts[2:]
        files, status, headers = self.server.repositories.get(name), 200, {}
        if self.server.hanging and self.server.hanging in self.path:
            self.server.flowing.wait()
        if not name:
            body = json.dumps(self.server.search(parse_qs(address.query))).encode()
        elif name in self.server.broken:
            body, status = b"", 403
        elif files is None:
            body, status, headers = b"", 404, {"X-Error-Code": "RepoNotFound"}
        elif rest[:1] == ["resolve"]:
            path = "/".join(rest[2:])
            body, status = files[path], 400 if path in self.server.broken else 200
            entry = _entry(path, body)
            headers = {"X-Repo-Commit": self.server.commit, "ETag": entry.get("lfs", entry)["oid"]}
        elif rest[:1] == ["tree"]:
            huge = {"model.safetensors": {"size": 10**13}} if name.endswith("huge") else {}
            tree = [_entry(path, data) | huge.get(path, {}) for path, data in files.items()]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": name, "sha": self.server.commit}).encode()
        self.send_response(status)
        for header in (*headers.items(), ("Content-Length", len(body))):
            self.send_header(*header)
        with suppress(ConnectionError):
            self.end_headers()
        return body

    def log_message(self, *_):
        pass
