"""A real `mlxd serve` on a free port, which sees nothing of the user's own home, models or settings."""

import functools
import http.client
import itertools
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
from click.testing import CliRunner, Result

from mlxd.daemon.cli import main
from mlxd.daemon.cli.children import MLXD

_OWN_SETTINGS = ("MLXD_", "HF_", "HUGGINGFACE_", "OMLX_", "XDG_")
# Below the ports that the system picks from, for a bind to port 0 or for a client's end of a connection.
_PORT_BLOCKS = range(11_000, 16_000, 200)


def _can_bind(holder: socket.socket, port: int) -> bool:
    try:
        holder.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True


@functools.cache
def _own_ports() -> tuple[socket.socket, Iterator[int]]:
    """A block of ports for this process alone, which holds the block's first UDP port as its claim."""
    claim = socket.socket(type=socket.SOCK_DGRAM)
    first = next(port for port in _PORT_BLOCKS if _can_bind(claim, port))
    return claim, itertools.cycle(range(first, first + _PORT_BLOCKS.step))


def free_port() -> int:
    """A port that stays free until its server binds it, and while that server restarts."""
    for port in itertools.islice(_own_ports()[1], _PORT_BLOCKS.step):
        with socket.socket() as probe:
            if _can_bind(probe, port):
                return port
    raise OSError("all of this process's ports are in use")


def wait_until(condition: Callable, seconds: float = 60):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return value


def is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def suspended(process: psutil.Process) -> Iterator[psutil.Process]:
    """The process stands still during the block, in which it may be killed."""
    process.suspend()
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def scratch_environment(root: Path) -> dict[str, str]:
    """This process's environment, with HOME at `root/user`, MLXD_HOME at `root/mlxd` and no Hub access."""
    (root / "user").mkdir(parents=True, exist_ok=True)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_OWN_SETTINGS)}
    return kept | {"HOME": str(root / "user"), "MLXD_HOME": str(root / "mlxd"), "HF_HUB_OFFLINE": "1"}


def model_tables(models: dict[str, Path]) -> list[str]:
    return [f"[models.{json.dumps(name)}]\nmodel = {json.dumps(str(path))}" for name, path in models.items()]


def keyed_config(api_key: str, models: dict[str, Path]) -> str:
    """A config that offers folders under any names. Without drafts, an endless reply lasts long enough."""
    return "\n".join([f'api_keys = ["{api_key}"]', "[defaults]\nspeculation = false", *model_tables(models)])


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json.loads(self.text)

    def events(self) -> list:
        """The JSON of each server-sent event, without the closing `[DONE]`."""
        lines = [line.removeprefix("data: ") for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]


class Daemon:
    """An `mlxd` command that keeps running, with all its state under `root`."""

    def __init__(self, root: Path, command: list[str], port: int, start_seconds: float = 60) -> None:
        self.env, self.port = scratch_environment(root), port
        self.home = Path(self.env["MLXD_HOME"])
        self._command, self._start_seconds = [*command, "--port", str(port)], start_seconds
        self._output = root / f"output-{port}.txt"

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_) -> None:
        self.stop()

    def write_config(self, text: str) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.home / "config.toml").write_text(text, encoding="utf-8")

    def start(self) -> Self:
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                self._command, env=self.env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            wait_until(self._has_started, self._start_seconds)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> int:
        """Send SIGTERM and return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(40)
        finally:
            self.process.kill()

    def output(self) -> str:
        """All that it has written to its terminal."""
        return self._output.read_text(encoding="utf-8", errors="replace")

    def run(self, *arguments: str) -> Result:
        """Runs another command as its owner would, but in this process, which saves the imports."""
        hidden = dict.fromkeys(os.environ.keys() - self.env.keys())
        return CliRunner().invoke(main, arguments, env=hidden | self.env, catch_exceptions=False)

    def _has_started(self) -> bool:
        assert self.process.poll() is None, f"mlxd exited with {self.process.returncode}:\n{self.output()}"
        return self._is_up()

    def _is_up(self) -> bool:
        raise NotImplementedError


class Server(Daemon):
    """`with Server(tmp_path, model, "--kv-bits", 8, config="...") as server:` runs `mlxd serve`.

    All state is under `root`, so a second server on the same root is a restart. `api_key` is only what
    `get` and `post` send: give the server its own keys in `config`.
    """

    def __init__(
        self,
        root: Path,
        *arguments: object,
        config: str | None = None,
        env: dict[str, str] | None = None,
        api_key: str | None = None,
        port: int | None = None,
        start_seconds: float = 60,
    ) -> None:
        super().__init__(root, [*MLXD, "serve", *map(str, arguments)], port or free_port(), start_seconds)
        self.env |= env or {}
        self.url, self.api_key = f"http://127.0.0.1:{self.port}", api_key
        if config is not None:
            self.write_config(config)

    def status(self) -> dict:
        return self.get("/admin/status").json()

    def card(self, name: str) -> dict:
        return next(card for card in self.status()["models"] if card["name"] == name)

    def workers(self, spare: bool = False) -> list[psutil.Process]:
        """The processes that hold models, and perhaps also the one that waits for a model."""
        children = psutil.Process(self.process.pid).children()
        skipped = None if spare else self.status()["spare_pid"]
        return [child for child in children if _is_worker(child) and child.pid != skipped]

    def spare(self) -> psutil.Process:
        """The process in which the next model will load, once it has connected."""
        pid = wait_until(lambda: self.status()["spare_pid"])
        wait_until(lambda: not any((self.home / "sockets").iterdir()))
        return psutil.Process(pid)

    def get(self, path: str, headers: dict[str, str] | None = None) -> Response:
        return self.request("GET", path, None, headers)

    def post(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Response:
        """Send `body` as JSON, or as it is if it is bytes."""
        data = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        return self.request("POST", path, data, {"Content-Type": "application/json"} | (headers or {}))

    def request(
        self, method: str, path: str, data: bytes | None = None, headers: dict[str, str] | None = None
    ) -> Response:
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=150)
        try:
            connection.request(method, path, data, key | (headers or {}))
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def _is_up(self) -> bool:
        """It answers HTTP. Its models may still be loading."""
        try:
            self.get("/health")
        except ConnectionError:
            return False
        return True


def _is_worker(process: psutil.Process) -> bool:
    try:
        return "mlxd.worker" in process.cmdline()
    except psutil.NoSuchProcess:
        return False
