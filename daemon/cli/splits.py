"""What `ps` and `doctor` say of models that are split over several Macs."""

import asyncio
from collections.abc import Iterator
from typing import Any

from ..catalog.catalog import Catalog, ServedModel
from ..config.schema import Config
from ..config.units import format_size
from ..split import SplitError
from ..split.division import survey

PART_HEADERS = ("MAC", "PART", "STATE", ">WEIGHTS", ">MEMORY", ">BUDGET", "LINK")


def part_row(part: dict[str, Any]) -> tuple[str, ...]:
    share = "layers {}-{}".format(*part["layers"]) if part["split"] == "pipeline" else f"shard {part['rank']}"
    sizes = (format_size(part[key]) for key in ("weight_bytes", "memory_used", "memory_budget"))
    delay = "" if part["round_trip"] is None else f", {1000 * part['round_trip']:.1f} ms"
    return part["node"] or "the leader", share, part["state"], *sizes, part["link"] + delay


def describe_part(part: dict[str, Any]) -> str:
    mac, share, state, _, used, budget, link = part_row(part)
    return f"{share} on {mac}: {state}, {used} of {budget}, over {link}"


def check_splits(catalog: Catalog, config: Config, budget: int) -> Iterator[tuple[bool, str]]:
    """Make the checks that come before a load, and load nothing. Says of each model whether it passed."""
    models = {model.key: model for model in reversed(catalog.models.values()) if model.load.split}
    for model in reversed(models.values()):
        try:
            yield True, f"{model.name}: {asyncio.run(_plan(model, config, budget))}"
        except SplitError as error:
            yield False, f"{model.name}: {error}"


async def _plan(model: ServedModel, config: Config, budget: int) -> str:
    from ..split.session import LEADER, Session  # ZeroMQ would slow the start of every other command

    async with Session(model, config) as session:
        await session.check_nodes()
        division = session.divide(survey(model.load), min(budget, model.load.memory_budget or budget))
    names = [LEADER, *(node.node for node in session.nodes)]
    parts = [
        f"{f'{layers} layers, ' * (division.mode == 'pipeline')}{format_size(weights)} on {name}"
        for name, layers, weights in zip(names, division.layers, division.weights, strict=True)
    ]
    return f"every Mac is ready for a {division.mode} split over {session.link}: {'; '.join(parts)}"
