"""`mlxd bench`, and the parts of it that a comparison with another server reuses."""

from collections.abc import Callable
from importlib.metadata import version

import click

from ..display import json_option, print_json
from ..locate import locate
from ..machine import describe_machine
from . import contest
from .contest import Contender, Plan
from .workloads import WORKLOADS


def benchmark(name: str, rounds: int) -> Callable[[Callable[[Plan], list[Contender]]], click.Command]:
    """Makes a command of a function that says which servers take part. Its docstring is the help."""

    def make(choose: Callable[[Plan], list[Contender]]) -> click.Command:
        @click.command(name, help=choose.__doc__, context_settings={"show_default": True})
        @click.argument("model")
        @click.option("--draft-model", metavar="MODEL", help="A small model that drafts for MODEL.")
        @click.option(
            "--only", multiple=True, type=click.Choice(WORKLOADS), help="Run this workload. Repeatable."
        )
        @click.option(
            "--rounds", type=click.IntRange(1), default=rounds, help="Report the median of so many."
        )
        @click.option("--prompt-words", type=click.IntRange(1), default=1000, help="Length of a long prompt.")
        @click.option("--reply-tokens", type=click.IntRange(2), default=128, help="Length of each reply.")
        @json_option
        def command(
            model: str, draft_model: str | None, only: tuple[str, ...], as_json: bool, **sizes: int
        ) -> None:
            workloads = tuple(key for key in WORKLOADS if key in only or not only)
            plan = Plan(locate(model), locate(draft_model) if draft_model else None, workloads, **sizes)
            contenders = choose(plan)
            figures = contest.run(plan, contenders)
            versions = {package: version(package) for package in ("mlxd", "mlx", "mlx-lm")}
            if as_json:
                results = {key: {"unit": WORKLOADS[key].unit, "figures": row} for key, row in figures.items()}
                setup = {"model": model, "draft_model": draft_model, "machine": describe_machine()}
                print_json(setup | sizes | {"versions": versions, "results": results})
                return
            click.echo(f"- Model: {model}" + (f", drafted by {draft_model}" if draft_model else ""))
            click.echo(f"- Machine: {describe_machine()}")
            click.echo(
                f"- Versions: {', '.join(f'{package} {number}' for package, number in versions.items())}"
            )
            click.echo(
                f"- Long prompts of {plan.prompt_words} words, replies of up to {plan.reply_tokens} tokens, "
                f"{f'medians of {plan.rounds} rounds' if plan.rounds > 1 else 'one round'}\n"
            )
            click.echo(contest.markdown(figures, contenders))

        return command

    return make


@benchmark("bench", rounds=1)
def bench(plan: Plan) -> list[Contender]:
    """Measure MODEL's prefill, decode, batch and speculation speed, as a Markdown table.

    MODEL is a folder or a Hugging Face name. It runs in a private server with default settings, once with
    speculation and once without, so unload other models first.
    """
    return [plan.mlxd(speculation=True), plan.mlxd(speculation=False)]
