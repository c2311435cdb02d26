"""`mlxd logs`."""

import base64
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from ..home import Home
from .client import own_daemon, own_key_option
from .display import escaped


@click.command()
@click.option("--lines", "-n", type=click.IntRange(0), default=50, show_default=True, metavar="N")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new lines.")
@click.option("--requests", is_flag=True, help="Watch rendered prompts and raw replies instead.")
@own_key_option
def logs(lines: int, follow: bool, requests: bool, api_key: str | None) -> None:
    """Print the end of the server's log, which holds no prompts.

    With --requests, print what the models read and write from now until Ctrl-C, with their templates and
    markers. None of it is written to disk.
    """
    home = Home.find()
    if not requests:
        if not home.log.exists():
            raise click.ClickException(f"There is no log yet, at {home.log}")
        os.execvp("tail", ["tail", "-n", str(lines), *["-F"] * follow, str(home.log)])
    daemon = own_daemon(api_key)
    if daemon is None:
        raise click.ClickException("mlxd is not running.")
    stream = daemon.lines("/admin/requests")
    with suppress(KeyboardInterrupt):
        next(stream, None)  # the first ping says that the server is watching
        click.secho("Watching new requests. Ctrl-C stops.", dim=True, err=True)
        _print(json.loads(line) for line in stream if line.strip())
        raise click.ClickException("The server stopped, or this output was not read fast enough.")


def _print(traces: Iterable[dict[str, Any]]) -> None:
    """Replies run side by side, so each is printed in whole lines, under a heading with its id."""
    unfinished: dict[str, dict[str, bytes]] = defaultdict(lambda: defaultdict(bytes))
    heading = None

    def show(title: str, text: bytes) -> None:
        nonlocal heading
        if title != heading:
            click.secho(escaped(f"──── {title}"), fg="cyan")
        heading = title
        click.echo(escaped(text.decode(errors="backslashreplace")))

    for trace in traces:
        text, replies = base64.b64decode(trace["text"]), unfinished[trace["id"]]
        title = f"{trace['id']} {trace['model']}: {trace['part']}"
        if trace["part"] == "end":
            for reply, rest in unfinished.pop(trace["id"]).items():
                if rest:
                    show(reply, rest)
            show(title, text)
        elif trace["part"] == "prompt":
            show(title, text)
        else:
            title += f" {trace['choice'] + 1}" * bool(trace["choice"])
            whole, newline, replies[title] = (replies[title] + text).rpartition(b"\n")
            if newline:
                show(title, whole)
