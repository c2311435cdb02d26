"""From a model's name to a server that has it loaded, with a download and a server on the way if need be."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from .client import Daemon, find_daemon
from .display import spinner
from .download import no_models_yet
from .locate import find_on_disk, locate, models_on_disk, served_name
from .temporary import own_server


@contextmanager
def ready(reference: str | None, url: str | None, api_key: str | None) -> Iterator[tuple[Daemon, str]]:
    """The server, and the name that the model has there."""
    daemon = find_daemon(url, api_key)
    name, folder = reference and served_name(reference, daemon), None
    with ExitStack() as stack:
        if not url:
            if reference and name and not (daemon and daemon.offers(name)):
                folder = find_on_disk(name.removesuffix(":latest")) or locate(reference)
            elif not (
                reference or daemon or any(m.load.kind == "generate" for m in models_on_disk().values())
            ):
                raise click.ClickException(no_models_yet())
            daemon = stack.enter_context(own_server(api_key))
        assert daemon
        name = name or str(daemon.choose_model(None)["id"])
        load_model(daemon, name, folder)
        yield daemon, name


def load_from_disk(daemon: Daemon, reference: str, **options: Any) -> dict[str, Any]:
    name = served_name(reference, daemon)
    folder = find_on_disk(name) if daemon.owner_key and not daemon.offers(name) else None
    return load_model(daemon, name, folder, **options)


def load_model(daemon: Daemon, name: str, folder: Path | None, **options: Any) -> dict[str, Any]:
    """`folder` is where the model is, in case the server does not offer it yet."""
    with spinner(f"Loading {name}"):
        return daemon.post("/admin/load", {"model": name, "folder": folder and str(folder)} | options)
