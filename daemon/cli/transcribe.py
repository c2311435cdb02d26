"""`mlxd run` with a model that transcribes."""

import sys
from typing import Any

import click

from .client import Daemon, Form
from .display import print_json, printable, progress_bar

_ROUTE = "/v1/audio/transcriptions"


def transcribe(daemon: Daemon, model: str, prompt: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """`prompt` names the recordings. With none, one is read from a pipe."""
    if not prompt and sys.stdin.isatty():
        raise click.UsageError("This model transcribes speech. Give a FILE, or pipe one in.")
    fields = {"model": model, "prompt": options["system"] or "", "temperature": options["temperature"] or 0}
    for path in prompt or ["-"]:
        with click.File("rb").convert(path, None, None) as file:
            if as_json:
                print_json(daemon.post(_ROUTE, Form(file, **fields, response_format="verbose_json")))
            else:
                _print_as_it_comes(daemon, Form(file, **fields, stream=True))


def _print_as_it_comes(daemon: Daemon, form: Form) -> None:
    """Each window's text is a line, so that the bar can stay below it."""
    with progress_bar() as progress:
        task = progress.add_task("Transcribing", total=None)
        for event in daemon.events(_ROUTE, form):
            progress.update(task, completed=event.get("seconds"), total=event.get("duration"))
            if text := event.get("delta", "").strip():
                print(printable(text), flush=True)
            elif event.get("text") == "":  # only the last event has the whole text
                progress.console.print("No speech was heard.")
