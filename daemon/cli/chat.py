"""`mlxd chat`."""

import importlib
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

import click

from .client import Daemon, with_daemon
from .display import json_option, print_json, printable


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, Any] = field(default_factory=dict)


@click.command()
@click.argument("model", required=False)
@click.argument("prompt", nargs=-1)
@click.option("--system", metavar="TEXT", help="A system prompt.")
@click.option("--think/--no-think", "think", default=None, help="Default: what the model prefers.")
@click.option("--thinking-budget", "thinking_token_budget", type=click.IntRange(0), metavar="TOKENS")
@click.option("--max-tokens", type=click.IntRange(1), metavar="TOKENS", help="The longest reply.")
@click.option("--temperature", type=click.FloatRange(0), metavar="T")
@click.option("--seed", type=int)
@json_option
@with_daemon
def chat(
    daemon: Daemon,
    model: str | None,
    prompt: tuple[str, ...],
    system: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Talk to MODEL on the running server.

    With a PROMPT, piped input or both, it answers once and exits. The answer goes to standard output, and
    the thinking, dimmed, to standard error.
    """
    settings = {name: value for name, value in given.items() if value is not None}
    request = {"model": model or daemon.choose_model(None)["id"], "reasoning_format": "parsed"} | settings
    opening = [{"role": "system", "content": system}] if system else []
    if sys.stdin.isatty() and not prompt and not as_json:
        _converse(daemon, request, opening)
        return
    question = "\n\n".join(part for part in (" ".join(prompt), _piped_text()) if part)
    if not question:
        raise click.UsageError("Give a PROMPT, or pipe one in.")
    answer = _ask(daemon, request, [*opening, {"role": "user", "content": question}], show=not as_json)
    if as_json:
        print_json(asdict(answer))


def _piped_text() -> str:
    try:
        return "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.ClickException(f"The piped input is not UTF-8 text: {error}") from None


def _converse(daemon: Daemon, request: dict[str, Any], opening: list[dict[str, str]]) -> None:
    importlib.import_module("readline")  # gives input() editing and history
    daemon.choose_model(request["model"])  # a wrong name fails now, not after the first question
    _aside(f"{printable(request['model'])}. /clear starts over, /bye or Ctrl-D leaves, Ctrl-C stops a reply.")
    history = opening
    while True:
        try:
            line = input(">>> ")
            if line.strip() == "/bye":
                return
            if line.strip() == "/clear":
                history = opening
            elif line.strip():
                asked = [*history, {"role": "user", "content": line}]
                answer = _ask(daemon, request, asked, show=True)
                said = {"role": "assistant", "content": answer.content, "reasoning_content": answer.reasoning}
                history = [*asked, said]
                _aside("{predicted_n} tokens, {predicted_per_second:.1f} a second".format_map(answer.timings))
        except EOFError:
            click.echo()
            return
        except KeyboardInterrupt:
            click.echo()
        except click.ClickException as error:
            error.show()


def _ask(daemon: Daemon, request: dict[str, Any], messages: list[dict[str, str]], show: bool) -> Answer:
    answer, thoughts, words = Answer(), [], []
    for chunk in daemon.chat(request | {"messages": messages}):
        answer.usage = chunk.get("usage") or answer.usage
        answer.timings = chunk.get("timings") or answer.timings
        for choice in chunk["choices"]:
            answer.finish_reason = choice["finish_reason"] or answer.finish_reason
            if thought := choice["delta"].get("reasoning_content"):
                thoughts.append(thought)
                if show:
                    _aside(printable(thought), nl=False)
            if text := choice["delta"].get("content"):
                if show:
                    if thoughts and not words:
                        _aside("\n")
                    # A pipe gets the exact text.
                    click.echo(printable(text) if sys.stdout.isatty() else text, nl=False, color=True)
                words.append(text)
    answer.reasoning, answer.content = "".join(thoughts), "".join(words)
    if show:
        click.echo()
        if answer.finish_reason == "length":
            _aside("The reply was cut off at the token limit.")
    return answer


def _aside(text: str, nl: bool = True) -> None:
    click.secho(text, dim=True, err=True, nl=nl)
