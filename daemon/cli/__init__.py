"""The `mlxd` command. A subcommand's module is imported only when it runs, so that the rest start fast."""

import difflib
import importlib
import os
import sys
from typing import Any

import click

from ..home import Home, StartError
from ..library import LibraryError
from ..service import ServiceError

# section: {command: (module, summary)}
_COMMANDS = {
    "Using a model": {
        "run": ("chat", "Talk to a model, after downloading it and starting a server if need be."),
        "launch": ("launch", "Start Claude Code, Codex or opencode on a model, in the same way."),
        "chat": ("chat", "Talk to a model on the running server."),
    },
    "Serving": {
        "serve": ("serve", "Serve models over HTTP."),
        "node": ("serve", "Run parts of models that another Mac leads."),
        "service": ("service", "Keep the server running in the background, under launchd."),
        "ps": ("models", "Show the loaded models and the running requests."),
        "load": ("models", "Load a model now."),
        "unload": ("models", "Free a model's memory."),
    },
    "Models": {
        "search": ("library", "Find MLX conversions on Hugging Face."),
        "pull": ("library", "Download a model."),
        "list": ("models", "List the models on offer."),
        "show": ("show", "Describe a model."),
        "rm": ("library", "Delete a downloaded model."),
    },
    "Upkeep": {
        "doctor": ("doctor", "Check this machine, the config and the server."),
        "logs": ("logs", "Print the log, or watch prompts and replies."),
        "cache": ("cache", "Show or clear the disk cache of prompts."),
        "bench": ("bench", "Measure a model's speed on this machine."),
    },
}
_MODULES = {name: module for section in _COMMANDS.values() for name, (module, _) in section.items()}
# What other programs call them.
_SYNONYMS = {"ls": "list", "stop": "unload", "start": "serve", "get": "pull", "download": "pull"}
_SYNONYMS |= {"remove": "rm", "delete": "rm", "info": "show", "status": "ps"}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f".{_MODULES[cmd_name]}", __name__)
        return next(c for c in vars(module).values() if isinstance(c, click.Command) and c.name == cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] in (["help"], ["version"]):
            args = [*args[1:], f"--{args[0]}"]
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        typed = args[0]
        if typed in ("create", "cp") and not ctx.resilient_parsing:  # Ollama's, for a Modelfile and a copy
            ctx.fail(f"No such command {typed!r}. Make a profile on the page, or in {Home.find().config}.")
        if typed not in _MODULES and not typed.startswith("-") and not ctx.resilient_parsing:
            close = difflib.get_close_matches(typed, [*_MODULES, *_SYNONYMS], n=1)
            meant = _SYNONYMS.get(close[0], close[0]) if close else f"run {typed}" * ("/" in typed)
            ctx.fail(f"No such command {typed!r}." + f" Did you mean `mlxd {meant}`?" * bool(meant))
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (StartError, ServiceError, LibraryError, OSError) as error:
            raise click.ClickException(str(error)) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:7}", summary) for name, (_, summary) in commands.items()])


@click.group("mlxd", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mlxd", message="mlxd %(version)s")
def main() -> None:
    """A model server for the Mac, built on MLX.

    \b
    To begin:
      mlxd run HuggingFaceTB/SmolLM2-135M-Instruct
    """
    # In an ASCII locale, Python cannot name a folder such as `modèles`, and only a new start changes that.
    if sys.getfilesystemencoding() != "utf-8" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
