"""`mlxd node`."""

import click

from ..config.schema import NODE_PORT
from ..config.units import parse_size
from ..node import server
from .serve import trim_service_output


@click.command()
@click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS", show_default=True, help="Where leaders reach it."
)
@click.option("--port", type=click.IntRange(0, 65535), default=NODE_PORT, metavar="N", show_default=True)
@click.option("--memory-budget", type=parse_size, metavar="SIZE", help="For all its parts, as in 96GB.")
def node(host: str, port: int, memory_budget: int | None) -> None:
    """Run parts of models that another Mac leads, until Ctrl-C.

    Both need the same node_key in config.toml, and the same model. On the leader, the model's table names
    this Mac in `nodes`. Listen only on a private link: the model's activations cross it in the clear.
    """
    trim_service_output()
    server.run(host, port, {"memory_budget": memory_budget} if memory_budget else {})
