"""`mlxd bench`."""

import sys
from importlib.metadata import version

import click

from ...catalog.discovery import absolute
from ...mac import describe_machine
from ..display import json_option, print_json
from ..local import Local
from ..locate import locate
from . import contest, report
from .contest import Plan
from .workloads import WORKLOADS


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--draft-model", metavar="MODEL", help="A drafter for MODEL, of any kind.")
@click.option("--only", multiple=True, type=click.Choice(WORKLOADS), help="Run this workload. Repeatable.")
@click.option("--rounds", type=click.IntRange(1), default=1, help="Report the median of so many.")
@click.option("--prompt-words", type=click.IntRange(1), default=1000, help="Length of a long prompt.")
@click.option("--reply-tokens", type=click.IntRange(2), default=128, help="Length of each reply.")
@json_option
def bench(model: str, draft_model: str | None, only: tuple[str, ...], as_json: bool, **sizes: int) -> None:
    """Measure MODEL's speed beside mlx_lm.server, and check that their greedy texts agree.

    MODEL is a folder or a Hugging Face name. It runs in private servers with default settings, one at a time:
    mlxd with speculation, mlxd without, and mlx_lm.server. Unload other models first.
    """
    workloads = tuple(key for key in WORKLOADS if key in only or not only)
    folder = locate(model, drafter=not draft_model)
    draft = locate(draft_model, drafter=False) if draft_model else None
    local = Local()
    folders = tuple(absolute(each, local.home) for each in local.config.model_folders)
    plan = Plan(folder, draft, workloads, model_folders=folders, **sizes)
    contenders = plan.contenders()
    figures, texts, stats = contest.run(plan, contenders)
    drafts, attention = stats.get("drafts", {}), stats.get("attention", {})
    differences = report.first_differences(texts)
    versions = {package: version(package) for package in ("mlxd", "mlx", "mlx-lm")}
    if as_json:
        results = {key: {"unit": WORKLOADS[key].unit, "figures": row} for key, row in figures.items()}
        setup = {"model": model, "draft_model": draft_model, "machine": describe_machine()}
        found = {"versions": versions, "results": results, "drafts": drafts, "differs_at": differences}
        print_json(setup | sizes | found | {"attention": attention})
        return
    click.echo(f"- Model: {model}" + (f", drafted by {draft_model}" if draft_model else ""))
    kept = (f"{name} {accepted:,} of {drafted:,}" for name, (drafted, accepted) in drafts.items())
    click.echo(f"- Drafts that mlxd kept: {', '.join(kept) or 'none'}")
    click.echo(f"- Machine: {describe_machine()}")
    click.echo(f"- Versions: {', '.join(f'{package} {number}' for package, number in versions.items())}")
    click.echo(
        f"- Long prompts of {plan.prompt_words} words, replies of up to {plan.reply_tokens} tokens, "
        f"{f'medians of {plan.rounds} rounds' if plan.rounds > 1 else 'one round'}\n"
    )
    click.echo(report.table(figures, [contender.name for contender in contenders]))
    click.echo(f"\n{report.agreement(differences)}")
    if attention:
        click.echo(f"\n{report.attention(attention)}\n")
    if sys.platform == "linux":
        click.echo("On a CPU, only a float32 or quantized model compares fairly: mlxd widens 16-bit weights.")
