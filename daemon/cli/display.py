"""What commands print: tables for people and JSON for programs."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

import click
from rich.console import Console
from rich.progress import Progress, ProgressColumn
from rich.table import Column, Table
from rich.text import Text

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")

_CONTROLS = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t")
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS}


def printable(text: str) -> str:
    """`text` without the control characters by which a model's output or name could drive the terminal."""
    return text.translate(_CONTROLS)


def escaped(text: str) -> str:
    """`text` with those control characters spelled out."""
    return text.translate(_ESCAPES)


def say(text: str) -> None:
    click.echo(printable(text))


def aside(text: str, nl: bool = True) -> None:
    """For the person at the terminal, and not for a pipe."""
    click.secho(printable(text), dim=True, err=True, nl=nl)


def warn(message: str) -> None:
    click.secho(f"Warning: {printable(message)}", fg="yellow", err=True)


def print_result(as_json: bool, value: object, sentence: str) -> None:
    if as_json:
        print_json(value)
    else:
        say(sentence)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with ">" is aligned right. Nothing is cut or wrapped, so a name can be copied."""
    columns = [Column(h.lstrip(">"), justify="right" if h.startswith(">") else "left") for h in headers]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    Console(width=10_000).print(table)


def spinner(message: str) -> AbstractContextManager[object]:
    return Console(stderr=True).status(Text(printable(message)))


def progress_bar(*columns: ProgressColumn) -> Progress:
    """It shows only at a terminal, and vanishes at its end."""
    console, to_terminal = Console(stderr=True), sys.stdout.isatty()
    return Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=to_terminal,
        disable=not console.is_terminal,
    )


def describe_format(found: dict[str, str]) -> list[str]:
    """Phrases for what a chat template shows of how its model writes."""
    return [
        f"thinks in {found['thought']!r}" if "thought" in found else "does not think",
        *([f"takes the efforts {found['efforts']}"] if "efforts" in found else ()),
        *([f"answers in {found['answer']!r}"] if "answer" in found else ()),
        f"calls tools as {found['call']!r}" if "call" in found else f"cannot use tools: {found['no_tools']}",
        *(
            [f"gets its tools in the system prompt, as {found['tools_in_system']}"]
            if "tools_in_system" in found
            else ()
        ),
    ]
