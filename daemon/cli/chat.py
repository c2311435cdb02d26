"""`mlxd run` and `mlxd chat`."""

import sys
from dataclasses import asdict
from typing import Any, BinaryIO

import click

from ...protocol.files import as_text
from .answer import Answer, ask
from .client import Daemon, address_options, with_daemon
from .display import json_option, print_json
from .locate import served_name
from .question import attach_named_files, file_part, user_message
from .ready import ready
from .transcribe import transcribe

_PARAMETERS = [
    click.Argument(["model"], required=False),
    click.Argument(["prompt"], nargs=-1),
    click.Option(["--system"], metavar="TEXT", help="A system prompt."),
    click.Option(
        ["--image", "image_files"],
        type=click.File("rb"),
        multiple=True,
        metavar="FILE",
        help="An image or a PDF for the first message. It may be repeated.",
    ),
    click.Option(["--think/--no-think"], default=None, help="Default: what the model prefers."),
    click.Option(["--thinking-budget", "thinking_token_budget"], type=click.IntRange(0), metavar="TOKENS"),
    click.Option(["--max-tokens"], type=click.IntRange(1), metavar="TOKENS", help="The longest reply."),
    click.Option(["--temperature"], type=click.FloatRange(0), metavar="T"),
    click.Option(["--seed"], type=int),
    click.Option(
        ["--no-history"], is_flag=True, envvar="MLXD_NO_HISTORY", help="Save nothing that you type."
    ),
]
_ONE_ANSWER = """With a PROMPT, piped input or both, it answers once and exits. The answer goes to standard
output, and the thinking, dimmed, to standard error."""


@click.command(params=[*_PARAMETERS], epilog=_ONE_ANSWER)
@json_option
@address_options
def run(url: str | None, api_key: str | None, model: str | None, **options: Any) -> None:
    """Talk to MODEL: a name from `mlxd list`, a folder, or a Hugging Face name or address.

    It is downloaded if it is not on this machine. If no server is running, one runs while it is needed.
    For a model that transcribes speech, give recordings in place of PROMPT.
    """
    with ready(model, url, api_key) as (daemon, name):
        if daemon.cards().get(name, {}).get("kind") == "transcribe":
            transcribe(daemon, name, **options)
        else:
            _talk(daemon, name, **options)


@click.command(params=[*_PARAMETERS], epilog=_ONE_ANSWER)
@json_option
@with_daemon
def chat(daemon: Daemon, model: str | None, **options: Any) -> None:
    """Talk to MODEL on the running server. Unlike `mlxd run`, it downloads and starts nothing."""
    _talk(daemon, model and served_name(model, daemon), **options)


def _talk(
    daemon: Daemon,
    model: str | None,
    prompt: tuple[str, ...],
    system: str | None,
    image_files: tuple[BinaryIO, ...],
    no_history: bool,
    as_json: bool,
    **given: Any,
) -> None:
    settings = {name: value for name, value in given.items() if value is not None}
    card = daemon.choose_model(model)  # so a wrong name fails at once
    request = {"model": card["id"], "reasoning_format": "parsed"} | settings
    files = [file_part(str(getattr(file, "name", "")), file.read()) for file in image_files]
    if sys.stdin.isatty() and not prompt and not as_json:
        from .conversation import ChatSession  # its line editor takes a tenth of a second to import

        ChatSession(daemon, request, system, files).run(keep_history=not no_history)
        return
    question = "\n\n".join(part for part in (" ".join(prompt), _piped_text()) if part)
    if not question and not files:
        raise click.UsageError("Give a PROMPT, or pipe one in.")
    files += attach_named_files(" ".join(prompt), card["vision"])
    answer = Answer()
    ask(daemon, request, system, [user_message(question, files)], answer, show=not as_json)
    if as_json:
        print_json(asdict(answer))


def _piped_text() -> str:
    try:
        return "" if sys.stdin.isatty() else as_text(sys.stdin.buffer.read())
    except UnicodeError as error:
        raise click.ClickException(f"The piped input is not UTF-8 text: {error}") from None
