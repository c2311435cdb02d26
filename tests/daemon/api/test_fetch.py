import asyncio
import socket

import pytest

from mlxd.daemon.api import fetch
from mlxd.daemon.api.fetch import Fetcher
from mlxd.daemon.config.schema import Config
from mlxd.protocol.files import BadFile


def test_no_host_is_listed_by_default():
    with pytest.raises(BadFile, match="image_hosts"):
        asyncio.run(Fetcher(Config().image_hosts, 100).data("http://127.0.0.1/a.png"))


def test_a_silent_host_is_given_up_on(monkeypatch):
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.1)
    fetcher = Fetcher(["127.0.0.1"], 100)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(BadFile, match="within"):
        asyncio.run(fetcher.data(f"http://127.0.0.1:{silent.getsockname()[1]}/a.png"))
