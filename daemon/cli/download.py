"""A download at the terminal, and what to suggest where there is no model yet."""

import subprocess
import sys
from contextlib import ExitStack

import click
from rich import progress

from ..config.units import format_size
from ..library import Unsuitable
from ..library.child import Done, child_command, read_report
from ..library.fit import suggestions
from ..library.stored import sweep_partial_files
from .children import child
from .display import printable, progress_bar, warn
from .local import Local


def download(name: str, yes: bool = False, budget: int | None = None, drafter: bool = True) -> Done:
    """Warns of a model that would not load, and at a terminal asks whether to go on."""
    budget = budget or Local().budget
    try:
        return _download(name, budget, False, drafter)
    except Unsuitable as reason:
        warn(str(reason))
    if sys.stdin.isatty() and not yes:
        click.confirm("Download it anyway?", abort=True, err=True)
    return _download(name, budget, True, drafter)


def no_models_yet() -> str:
    budget = Local().budget
    models = suggestions(budget)
    width = max((len(model.name) for model in models), default=0)
    lines = [f"  mlxd run {m.name:{width}}  # about {format_size(m.size)}: {m.note}" for m in models]
    fitting = [f"These fit in the {format_size(budget)} that models have here:", *lines] if lines else []
    return "\n".join(["There are no models yet.", *fitting, "Find more with `mlxd search` and `mlxd pull`."])


def _download(name: str, budget: int, force: bool, drafter: bool) -> Done:
    bar = progress_bar(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    command = child_command("pull", name=name, budget=budget, force=force, drafter=drafter)
    cleanup = ExitStack()
    cleanup.callback(sweep_partial_files)  # after the child has ended, however it did
    with cleanup, bar, child(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        task = bar.add_task(printable(name), total=None)
        while not isinstance(report := read_report(process.stdout.readline()), Done):
            bar.update(
                task, description=printable(report.name), completed=report.completed, total=report.total
            )
    for note in report.notes:
        click.echo(printable(note), err=True)
    return report
