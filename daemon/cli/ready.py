"""From a model's name to a server that has it loaded, with a download and a server on the way if need be."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from .client import Daemon, find_daemon
from .display import spinner
from .download import no_models_yet
from .local import Local
from .locate import find_on_disk, locate, served_name
from .temporary import own_server


@contextmanager
def ready(reference: str | None, url: str | None, api_key: str | None) -> Iterator[tuple[Daemon, str]]:
    """The server, and the name that the model has there."""
    daemon = find_daemon(url, api_key)
    name, folder = reference and served_name(reference, daemon), None
    with ExitStack() as stack:
        if not url:
            if name and not (daemon and daemon.offers(name)):
                folder = locate(name)
            elif not (daemon or "generate" in Local().catalog.kinds.values()):
                raise click.ClickException(no_models_yet())
            daemon = stack.enter_context(own_server(api_key))
        assert daemon
        name = name or str(daemon.choose_model(None)["id"])
        load_model(daemon, name, folder)
        yield daemon, name


def load_model(daemon: Daemon, name: str, folder: Path | None = None, **options: Any) -> dict[str, Any]:
    """Returns its card. The user's own server is told the folder of a model that it does not offer yet."""
    if not folder and daemon.owner_key and not daemon.offers(name):
        folder = find_on_disk(name)
    with spinner(f"Loading {name}"):
        return daemon.post("/admin/load", {"model": name, "folder": folder and str(folder)} | options)
