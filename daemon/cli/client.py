"""How commands talk to a running daemon. It uses `http.client`, which starts fast and ignores proxies."""

import functools
import http.client
import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any
from urllib.parse import quote, urlsplit

import click

from ..config.file import ConfigError, read_config
from ..home import OWNER_KEY_HEADER, Home
from .display import printable
from .download import no_models_yet

_PATIENCE_SECONDS = 30  # for a GET. A POST may load a model or read a long prompt, so its caller decides.
_OTHER_USES = {
    "embed": "embeds texts, at /v1/embeddings",
    "rerank": "ranks documents, at /v1/rerank",
    "transcribe": "transcribes speech, with `mlxd run MODEL FILE`, or at /v1/audio/transcriptions",
}


class Form:
    """A multipart form with one file, which is sent as it is read."""

    def __init__(self, file: IO[bytes], **fields: Any) -> None:
        self._file, self._fields, self._boundary = file, fields, secrets.token_hex(16)
        self.content_type = f"multipart/form-data; boundary={self._boundary}"

    def __iter__(self) -> Iterator[bytes]:
        opening = f"--{self._boundary}\r\nContent-Disposition: form-data; name="
        for name, value in self._fields.items():
            yield f'{opening}"{name}"\r\n\r\n{value}\r\n'.encode()
        yield f'{opening}"file"; filename="file"\r\n\r\n'.encode()
        yield from iter(lambda: self._file.read(1 << 20), b"")
        yield f"\r\n--{self._boundary}--\r\n".encode()


@dataclass(frozen=True)
class Daemon:
    url: str
    api_key: str | None = None
    owner_key: str | None = None  # only for the server of this user's home

    def get(self, path: str) -> Any:
        with self._exchange(path) as response:
            return json.load(response)

    def post(self, path: str, body: dict[str, Any] | Form, timeout: float | None = None) -> Any:
        with self._exchange(path, body, timeout) as response:
            return json.load(response)

    def chat(self, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The chunks of a streamed chat completion."""
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return self.events("/v1/chat/completions", request | streamed)

    def events(self, path: str, body: dict[str, Any] | Form) -> Iterator[dict[str, Any]]:
        with self._exchange(path, body) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    chunk = json.loads(line.removeprefix(b"data:"))
                    if "error" in chunk:
                        raise click.ClickException(printable(chunk["error"]["message"]))
                    yield chunk
                    if chunk.get("type") == "transcript.text.done":
                        return
        raise click.ClickException(f"The server at {self.url} went away in the middle of a reply.")

    def lines(self, path: str) -> Iterator[bytes]:
        with self._exchange(path) as response:
            yield from response

    def cards(self) -> dict[str, dict[str, Any]]:
        """Every model that it knows, by name."""
        return {card["name"]: card for card in self.get("/admin/status")["models"]}

    def offers(self, name: str) -> bool:
        return bool(self.cards().get(name, {}).get("size"))  # one whose files are missing has none

    def choose_model(self, name: str | None) -> dict[str, Any]:
        """The `/v1/models` entry for `name`. With none, for the only chat model, or the only loaded one."""
        cards = self.cards()
        if name is None:
            chat = [card for card in cards.values() if card["kind"] == "generate"]
            likely = [card for card in chat if card["state"] == "ready"] or chat
            if len({card["worker"] for card in likely}) != 1:
                names = printable(", ".join(card["name"] for card in chat))
                raise click.ClickException(f"Name a model: {names}" if chat else no_models_yet())
            name = str(likely[0]["name"])
        if name in cards and (use := _OTHER_USES.get(cards[name]["kind"])):
            raise click.ClickException(printable(f"{name} cannot chat: it {use} of `mlxd serve`."))
        return self.get(f"/v1/models/{quote(name, safe='')}")

    @contextmanager
    def _exchange(
        self, path: str, body: dict[str, Any] | Form | None = None, timeout: float | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        headers = {"Content-Type": body.content_type if isinstance(body, Form) else "application/json"}
        if self.owner_key:
            headers[OWNER_KEY_HEADER] = self.owner_key
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        data = json.dumps(body) if isinstance(body, dict) else body
        try:
            address = urlsplit(self.url)
            kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
            with closing(kind(address.netloc, timeout=timeout if data else _PATIENCE_SECONDS)) as connection:
                connection.request("POST" if data else "GET", address.path + path, data, headers)
                if (response := connection.getresponse()).status != 200:
                    raise click.ClickException(printable(self._refusal(response)))
                yield response
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise click.ClickException(f"No answer from mlxd at {self.url}: {error}") from None

    def _refusal(self, response: http.client.HTTPResponse) -> str:
        if response.status == 401:
            return "The server wants its API key. Set MLXD_API_KEY, or pass --api-key."
        text = response.read().decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(text)["error"]["message"])
        return f"{self.url} answered {response.status}: {text[:300]}"


def find_daemon(url: str | None, api_key: str | None) -> Daemon | None:
    """The daemon at `url`, or else the one that runs on this user's MLXD_HOME."""
    home = Home.find()
    own = None if home.running_node() else home.running_url()
    if url:
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    if not own or (url and url != own):  # the home's keys go to no other server
        return Daemon(url, api_key) if url else None
    with suppress(ConfigError):
        api_key = api_key or next(iter(read_config(home).api_keys), None)
    return Daemon(own, api_key, home.owner_key.read_text("utf-8") if home.owner_key.exists() else None)


def own_daemon(api_key: str | None) -> Daemon | None:
    """For commands that act on this home alone. They must not seem to act on the server that others use."""
    daemon, url = find_daemon(None, api_key), os.environ.get("MLXD_URL")
    if url and find_daemon(url, api_key) != daemon:
        raise click.ClickException(
            f"MLXD_URL names another server, {printable(url)}. Run this command there, or unset MLXD_URL."
        )
    return daemon


own_key_option = click.option(
    "--api-key", envvar="MLXD_API_KEY", metavar="KEY", help="The server's key, if it is not in the config."
)


def address_options(command: Callable[..., None]) -> Callable[..., None]:
    key = click.option("--api-key", envvar="MLXD_API_KEY", show_envvar=True, metavar="KEY", help="Its key.")
    url = click.option(
        "--url", envvar="MLXD_URL", show_envvar=True, metavar="URL", help="A server other than your own."
    )
    return url(key(command))


def refuse_on_node(home: Home) -> None:
    if address := home.running_node():
        raise click.ClickException(f"This Mac is a node, at {address}. Ask its leader, there or with --url.")


def with_daemon(command: Callable[..., None]) -> Callable[..., None]:
    """Passes a command the `Daemon` as its first argument."""

    @address_options
    @functools.wraps(command)
    def connected(url: str | None, api_key: str | None, **options: Any) -> None:
        daemon = find_daemon(url, api_key)
        if daemon is None:
            refuse_on_node(Home.find())
            raise click.ClickException("mlxd is not running. Start it with `mlxd serve`, or pass --url.")
        command(daemon, **options)

    return connected
