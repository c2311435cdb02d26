"""`mlxd serve` and `mlxd node`, and the options that `mlxd service` shares with them."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from ..config.schema import NODE_PORT, ReasoningFormat
from ..config.units import parse_duration, parse_size
from ..home import under_launchd
from ..lifetime import run_daemon
from ..node.server import run_node
from ..server import run_server
from .locate import locate, locate_all
from .temporary import stop_when_unused

_SERVICE_OUTPUT_BYTES = 1_000_000
_PATH_FLAGS = ("adapter", "chat_template", "mtp_path", "draft_model")


def _option(*names: str, **details: Any) -> click.Option:
    """An option that is None unless given, so that the config's key of the same name stays in force."""
    return click.Option(names, default=None, **details)


def _checked(parse: Callable[[str], object]) -> Callable[[str], str]:
    """A type that keeps the user's own spelling, once `parse` has accepted it."""

    def check(text: str) -> str:
        parse(text)
        return text

    return check


OPTIONS = [
    _option("--host", metavar="ADDRESS", help="Default: 127.0.0.1. Beyond loopback it needs a key."),
    _option("--port", type=click.IntRange(0, 65535), metavar="N", help="Default: 8080."),
    _option("--allow-no-key", is_flag=True, help="Serve anyone who can reach the address."),
    _option("--memory-budget", type=_checked(parse_size), metavar="SIZE", help="For all models, as in 24GB."),
    _option("--context", type=click.IntRange(2), metavar="TOKENS", help="A limit below the model's own."),
    _option("--max-batch", type=click.IntRange(1), metavar="N", help="Replies at once. Default: 64."),
    _option("--idle-timeout", type=_checked(parse_duration), metavar="TIME", help="As in 15m, or never."),
    _option("--reasoning-format", type=click.Choice(get_args(ReasoningFormat)), help="Where thinking goes."),
    _option("--adapter", type=click.Path(exists=True, file_okay=False), help="A LoRA adapter's folder."),
    _option("--draft-model", metavar="MODEL", help="A drafter of any kind, or a small model to draft with."),
    _option("--mtp-path", type=click.Path(exists=True), help="MTP weights kept outside the model's folder."),
    _option("--speculation/--no-speculation", help="Default: on."),
    _option("--kv-bits", type=click.Choice([4, 8]), help="Quantize the KV cache."),
    _option("--prefix-cache/--no-prefix-cache", help="Reuse prompts seen before. Default: on."),
    _option("--read-ahead/--no-read-ahead", help="While idle, prepare a chat's next turn. Default: on."),
    _option("--disk-cache/--no-disk-cache", help="Keep them on disk too. Default: on."),
    _option("--disk-cache-size", type=_checked(parse_size), metavar="SIZE", help="Default: 20GB."),
    _option("--wire-memory/--no-wire-memory", help="Keep weights from being paged out. Default: on."),
    _option(
        "--chat-template", type=click.Path(exists=True, dir_okay=False), help="Replaces the model's own."
    ),
    _option("--trust-remote-code", is_flag=True, help="Let a checkpoint run its own Python."),
]


def anchored(reference: str) -> str:
    """A typed path starts at the working directory, unlike one in the config or in a launchd job."""
    path = os.path.expanduser(reference)
    return os.path.abspath(path) if os.path.exists(path) else reference


def given_flags(options: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in options.items() if value is not None}
    return given | {key: anchored(given[key]) for key in _PATH_FLAGS if key in given}


def resolve(models: tuple[str, ...], options: dict[str, Any]) -> tuple[dict[str, Path], dict[str, Any]]:
    """What `run_daemon` takes, with every model downloaded."""
    flags = given_flags(options)
    budget = parse_size(flags["memory_budget"]) if "memory_budget" in flags else None
    folders = locate_all(models, budget, flags.get("speculation", True) and "draft_model" not in flags)
    if "draft_model" in flags:
        flags["draft_model"] = str(locate(flags["draft_model"], drafter=False))
    return folders, flags


def _trim_service_output() -> None:
    """launchd appends a failing job's message to one file every ten seconds, and never rotates it."""
    if under_launchd() and os.fstat(sys.stderr.fileno()).st_size > _SERVICE_OUTPUT_BYTES:
        os.ftruncate(sys.stderr.fileno(), 0)


@click.command(params=[*OPTIONS])
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    envvar="MLXD_API_KEY",
    show_envvar=True,
    metavar="KEY",
    help="Require this key. Repeatable.",
)
@click.option("--model", "-m", "also", multiple=True, hidden=True)  # as mlx-lm and llama.cpp take it
@click.option("--temporary", is_flag=True, hidden=True)  # for `run` and `launch`
def serve(
    models: tuple[str, ...], also: tuple[str, ...], api_keys: tuple[str, ...], temporary: bool, **options: Any
) -> None:
    """Serve models until Ctrl-C.

    MODEL is a folder, a name from `mlxd list`, or a Hugging Face name, which is downloaded once. With none,
    every model on this machine is offered, and loads when a request names it.

    Options overrule config.toml in MLXD_HOME.
    """
    _trim_service_output()
    if temporary:
        stop_when_unused()
    run_daemon(run_server, *resolve(models + also, options | {"api_keys": list(api_keys) or None}))


@click.command()
@click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS", show_default=True, help="Where leaders reach it."
)
@click.option("--port", type=click.IntRange(0, 65535), default=NODE_PORT, metavar="N", show_default=True)
@click.option("--memory-budget", type=parse_size, metavar="SIZE", help="For all its parts, as in 96GB.")
def node(host: str, port: int, memory_budget: int | None) -> None:
    """Run parts of models that another Mac leads, until Ctrl-C.

    Both need the same node_key in config.toml, and the same model. On the leader, the model's table names
    this Mac in `nodes`. Listen only on a private link: the model's activations cross it in the clear.
    """
    _trim_service_output()
    run_daemon(partial(run_node, host, port), {}, {"memory_budget": memory_budget} if memory_budget else {})
