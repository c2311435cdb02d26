"""One reply, as the terminal shows it."""

import sys
from dataclasses import dataclass, field
from typing import Any

import click

from .client import Daemon
from .display import aside, printable


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, Any] = field(default_factory=dict)


def ask(
    daemon: Daemon,
    request: dict[str, Any],
    system: str | None,
    turns: list[dict[str, Any]],
    answer: Answer,
    show: bool,
) -> None:
    """Fills `answer` as the reply arrives, so that the caller has what came before a Ctrl-C."""
    opening = [{"role": "system", "content": system}] if system else []
    for chunk in daemon.chat(request | {"messages": [*opening, *turns]}):
        answer.usage = chunk.get("usage") or answer.usage
        answer.timings = chunk.get("timings") or answer.timings
        for choice in chunk["choices"]:
            answer.finish_reason = choice["finish_reason"] or answer.finish_reason
            if thought := choice["delta"].get("reasoning_content"):
                answer.reasoning += thought
                if show:
                    aside(thought, nl=False)
            if text := choice["delta"].get("content"):
                if show:
                    if answer.reasoning and not answer.content:
                        aside("\n")
                    # A pipe gets the exact text.
                    click.echo(printable(text) if sys.stdout.isatty() else text, nl=False, color=True)
                answer.content += text
    if show:
        click.echo()
        if answer.finish_reason == "length":
            aside("The reply was cut off at the token limit.")
