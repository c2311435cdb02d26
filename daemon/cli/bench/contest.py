"""Runs workloads against several servers, one at a time, and writes the figures as Markdown."""

import contextlib
import os
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import click

from ..children import MLXD, child
from ..client import Daemon
from ..display import spinner, warn
from .workloads import WORKLOADS, Target

Figures = dict[str, dict[str, float]]  # by workload, then by contender


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]  # takes `--port N` after it
    environment: dict[str, str] = field(default_factory=dict)
    enforces_schemas: bool = True


@dataclass(frozen=True)
class Plan:
    folder: Path
    draft_folder: Path | None
    workloads: tuple[str, ...]
    rounds: int
    prompt_words: int
    reply_tokens: int

    @property
    def draft_arguments(self) -> list[str]:
        return ["--draft-model", str(self.draft_folder)] if self.draft_folder else []

    def mlxd(self, speculation: bool) -> Contender:
        serve = [*MLXD, "serve", str(self.folder)]
        if speculation:
            return Contender("mlxd", serve + self.draft_arguments)
        return Contender("mlxd, no speculation", [*serve, "--no-speculation"])


def run(plan: Plan, contenders: list[Contender]) -> Figures:
    """Medians over the rounds. Every round starts each server afresh, so no cache carries over."""
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in plan.workloads}
    for round_number in range(1, plan.rounds + 1):
        for contender in contenders:
            names = [
                n for n in plan.workloads if contender.enforces_schemas or not WORKLOADS[n].needs_schemas
            ]
            if not names:
                continue
            stage = f"Round {round_number} of {plan.rounds}, {contender.name}"
            with _serving(contender) as server:
                target = Target(server, str(plan.folder), plan.prompt_words, plan.reply_tokens)
                with spinner(f"{stage}: loading"):
                    target.warm_up()
                for name in names:
                    title = f"{stage}: {WORKLOADS[name].title}"
                    try:
                        with spinner(title):
                            figure = WORKLOADS[name].measure(target)
                        samples[name][contender.name].append(figure)
                    except click.ClickException as error:  # the other figures may have taken minutes
                        warn(f"{title} was not measured: {error.message}")
    if not any(samples.values()):
        raise click.ClickException("Nothing could be measured.")
    return {
        name: {who: statistics.median(runs) for who, runs in row.items()} for name, row in samples.items()
    }


def markdown(figures: Figures, contenders: list[Contender]) -> str:
    """The last column is how many times better the first contender is than the last."""
    names = [contender.name for contender in contenders]
    rows = [["Workload", "Unit", *names, "Speed-up"]]
    for key, row in figures.items():
        workload, gain = WORKLOADS[key], "-"
        if names[0] in row and names[-1] in row:
            ratio = row[names[0]] / row[names[-1]]
            gain = f"{1 / ratio if workload.unit == 'ms' else ratio:.2f}x"
        cells = [f"{row[name]:,.1f}" if name in row else "-" for name in names]
        rows.append([workload.title, workload.unit, *cells, gain])
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width if i < 2 else "-" * (width - 1) + ":" for i, width in enumerate(widths)])
    lines = []
    for row in rows:
        cells = [cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        lines.append(f"| {' | '.join(cells)} |")
    free, held = figures.get("no-schema", {}), figures.get("schema", {})
    if changes := [f"{held[who] / free[who] - 1:+.1%} ({who})" for who in held if who in free]:
        lines += ["", f"A schema changes tokens per second by {', '.join(changes)}."]
    return "\n".join(lines)


@contextlib.contextmanager
def _serving(contender: Contender) -> Iterator[Daemon]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = Daemon(f"http://127.0.0.1:{port}")
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+", errors="replace") as log:
        # An empty home: default settings, a cold disk cache, and no clash with the user's own daemon.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MLXD_")}
        environment = inherited | contender.environment | {"MLXD_HOME": home}
        command = [*contender.command, "--port", str(port)]
        with child(command, env=environment, stdout=log, stderr=log) as process:
            while not server.answers():
                if process.poll() is not None:
                    log.seek(0)
                    raise click.ClickException(f"{contender.name} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield server
