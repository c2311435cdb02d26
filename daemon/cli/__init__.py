"""The `mlxd` command. A subcommand's module is imported only when it runs, so that the rest start fast."""

import importlib
from typing import Any

import click

from ..home import StartError
from ..service import ServiceError

# section: {command: (module, summary)}
_COMMANDS = {
    "Serving": {
        "serve": ("serve", "Serve models over HTTP."),
        "service": ("service", "Keep the server running in the background, under launchd."),
    },
    "Models": {
        "pull": ("pull", "Download a model from Hugging Face."),
        "list": ("models", "List the models on offer."),
        "ps": ("models", "Show the loaded models and the running requests."),
        "load": ("models", "Load a model now."),
        "unload": ("models", "Free a model's memory."),
    },
    "Clients": {
        "chat": ("chat", "Talk to a model."),
        "launch": ("launch", "Start Claude Code or Codex against the server."),
    },
    "Upkeep": {
        "doctor": ("doctor", "Check this machine, the config and the server."),
        "cache": ("cache", "Show or clear the disk cache of prompts."),
        "bench": ("bench", "Measure a model's speed on this machine."),
    },
}
_MODULES = {name: module for section in _COMMANDS.values() for name, (module, _) in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f".{_MODULES[cmd_name]}", __name__)
        return next(c for c in vars(module).values() if isinstance(c, click.Command) and c.name == cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (StartError, ServiceError, OSError) as error:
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
      mlxd serve HuggingFaceTB/SmolLM2-135M-Instruct
    """
