"""Runs workloads against several servers, one at a time."""

import contextlib
import json
import os
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import click

from ....protocol.checkpoint import read_json
from ....protocol.drafters import drafter_kind
from ...worker_process import worker_command
from ..children import MLXD, child
from ..client import Daemon
from ..display import spinner, warn
from .workloads import WORKLOADS, Target

Figures = dict[str, dict[str, float]]  # by workload, then by contender
# mlxd takes these from a model's generation_config.json and the peer does not, so their work would differ.
_NEUTRAL_SAMPLING = """[defaults]
top_k = 0
top_p = 1.0
min_p = 0.0
repetition_penalty = 1.0
presence_penalty = 0.0
frequency_penalty = 0.0
"""


class Contender(NamedTuple):
    name: str
    command: list[str]  # takes `--port N` after it
    enforces_schemas: bool = True


@dataclass(frozen=True)
class Plan:
    folder: Path
    draft_folder: Path | None = None
    workloads: tuple[str, ...] = ()
    rounds: int = 1
    prompt_words: int = 0
    reply_tokens: int = 0
    model_folders: tuple[Path, ...] = ()  # where drafters may lie

    def contenders(self) -> list[Contender]:
        draft = ["--draft-model", str(self.draft_folder)] if self.draft_folder else []
        kind = self.draft_folder and drafter_kind(read_json(self.draft_folder / "config.json"))
        peer_draft = draft if kind == "draft_model" else []  # the peer drafts only with a whole model
        serve = [*MLXD, "serve", str(self.folder)]
        peer = worker_command("mlxd.worker.runtime.peer", "--model", str(self.folder))
        return [
            Contender("mlxd", serve + draft),
            Contender("mlxd, no speculation", [*serve, "--no-speculation"]),
            Contender("mlx_lm.server", peer + peer_draft, enforces_schemas=False),
        ]


class Results(NamedTuple):
    figures: Figures  # medians over the rounds
    texts: dict[str, str]  # each contender's greedy text
    stats: dict[str, Any]  # the first contender's, from its worker


def run(plan: Plan, contenders: list[Contender]) -> Results:
    """Runs the workloads on each contender. Each starts afresh, so no cache carries over."""
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in plan.workloads}
    texts: dict[str, str] = {}
    stats: dict[str, Any] = {}
    for round_number in range(1, plan.rounds + 1):
        for contender in contenders:
            stage = f"Round {round_number} of {plan.rounds}, {contender.name}"
            with (
                _warning_if_refused(stage) if texts else contextlib.nullcontext(),
                _home(plan) as home,
                serving(contender, home) as server,
            ):
                target = Target(server, str(plan.folder), plan.prompt_words, plan.reply_tokens)
                with spinner(f"{stage}: loading"):
                    target.warm_up()
                    texts[contender.name] = texts.get(contender.name) or target.greedy_text()
                for name in plan.workloads:
                    if contender.enforces_schemas or not WORKLOADS[name].needs_schemas:
                        with (
                            _warning_if_refused(title := f"{stage}: {WORKLOADS[name].title}"),
                            spinner(title),
                        ):
                            figure = WORKLOADS[name].measure(target)
                            samples[name][contender.name].append(figure)
                if contender is contenders[0]:
                    with spinner(f"{stage}: timing attention"):
                        stats = _final_stats(server)
    if not any(samples.values()):
        raise click.ClickException("Nothing could be measured.")
    medians = {
        name: {who: statistics.median(runs) for who, runs in row.items()} for name, row in samples.items()
    }
    return Results(medians, texts, stats)


def _final_stats(server: Daemon) -> dict[str, Any]:
    """The worker's, once it has timed the kinds of attention that it met, which it does when idle."""
    while True:
        time.sleep(0.2)
        stats = next((card["stats"] for card in server.cards().values() if card["stats"]), {})
        if all(stats.get("attention", {}).values()):
            return stats


@contextlib.contextmanager
def _home(plan: Plan) -> Iterator[str]:
    """Default settings, a cold disk cache, and no clash with the user's own daemon."""
    with tempfile.TemporaryDirectory() as home:
        folders = json.dumps(list(map(str, plan.model_folders)), ensure_ascii=False)
        Path(home, "config.toml").write_text(f"model_folders = {folders}\n{_NEUTRAL_SAMPLING}", "utf-8")
        yield home


@contextlib.contextmanager
def _warning_if_refused(title: str) -> Iterator[None]:
    try:
        yield
    except click.ClickException as error:  # the other figures may have taken minutes
        warn(f"{title} was not measured: {error.message}")


@contextlib.contextmanager
def serving(contender: Contender, home: str) -> Iterator[Daemon]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MLXD_")}
    command = [*contender.command, "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
        child(command, env=inherited | {"MLXD_HOME": home}, stdout=log, stderr=log) as process,
    ):
        while not _listens(port):
            if process.poll() is not None:
                log.seek(0)
                raise click.ClickException(f"{contender.name} did not start:\n{log.read()[-2000:]}")
            time.sleep(0.1)
        yield Daemon(f"http://127.0.0.1:{port}")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
