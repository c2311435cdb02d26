"""Which split a model gets, and which of its layers go to which Mac."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import get_args

from ...protocol.commands import Load
from ...protocol.split import LayerSizes, SplitMode
from ..config.units import format_size
from ..worker_process import run_module
from . import SplitError

_SURVEY_SECONDS = 300


@dataclass(frozen=True)
class Division:
    """Each tuple has an entry for each rank."""

    mode: SplitMode
    layers: tuple[int, ...]  # how many each runs; in a tensor split, all
    weights: tuple[int, ...]
    cache_shares: tuple[float, ...]  # of the model's KV cache

    def layer_range(self, rank: int) -> tuple[int, int]:
        """The first and the last layer that a rank runs."""
        first = sum(self.layers[rank + 1 :]) if self.mode == "pipeline" else 0
        return first, first + self.layers[rank] - 1


def survey(load: Load) -> LayerSizes:
    """Blocks. It needs mlx-lm, so a process of its own does the work."""
    try:
        return run_module("mlxd.worker.distributed.survey", load, LayerSizes, _SURVEY_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        raise SplitError(f"its architecture could not be examined: {error}") from None


def usable_modes(layer_sizes: LayerSizes, asked: SplitMode | None) -> list[SplitMode]:
    modes: list[SplitMode] = [mode for mode in get_args(SplitMode) if mode not in layer_sizes.refusals]
    if asked and modes and asked not in modes:
        raise SplitError(f'{layer_sizes.refusals[asked]}. It can have split = "{modes[0]}"')
    if not modes:
        raise SplitError(f"it cannot be split: {'; '.join(dict.fromkeys(layer_sizes.refusals.values()))}")
    return [asked] if asked else modes


def divide(
    layer_sizes: LayerSizes, mode: SplitMode, names: Sequence[str], free: Sequence[int], total_bytes: int
) -> Division:
    """`total_bytes` includes drafters and a vision tower, which stay with the leader."""
    count, layer_bytes = len(names), sum(layer_sizes.layers)
    on_leader = max(total_bytes - layer_bytes, layer_sizes.embedding_bytes + layer_sizes.other_bytes)
    if mode == "tensor":
        layers = (len(layer_sizes.layers),) * count
        weights = [
            layer_sizes.shard_bytes + (layer_sizes.embedding_bytes if at else on_leader)
            for at in range(count)
        ]
        shares = (1 / count,) * count
    else:
        fixed = [on_leader, *[0] * (count - 2), layer_sizes.embedding_bytes]
        sizes = layer_sizes.layers[::-1]  # rank 0 runs the last layers
        rooms = [has - taken for has, taken in zip(free, fixed, strict=True)]
        cuts = [
            len(sizes) - first
            for first in reversed(range(len(sizes)))
            if first not in layer_sizes.tied_layers
        ]
        layers = layer_sizes.fixed_layers or _balance(sizes, [0, *cuts], rooms)
        ends = [0, *accumulate(layers)]
        weights = [fixed[rank] + sum(sizes[ends[rank] : ends[rank + 1]]) for rank in range(count)]
        shares = tuple(each / len(sizes) for each in layers)
    for name, needed, has in zip(names, weights, free, strict=True):
        if needed >= has:
            raise SplitError(
                f"{name} has {format_size(max(0, has))} of memory free for it, and the weights of its part "
                f"of a {mode} split take {format_size(needed)}"
            )
    return Division(mode, layers, tuple(weights), shares)


def _balance(sizes: Sequence[int], cuts: Sequence[int], rooms: Sequence[int]) -> tuple[int, ...]:
    """How many consecutive layers, at least one, each Mac gets, so that the fullest is least full."""
    before = [0, *accumulate(sizes)]

    @cache
    def best(rank: int, start: int) -> tuple[list[float], tuple[int, ...]]:
        """The best division of the layers from `cuts[start]` on among the Macs from `rank` on."""
        if rank == len(rooms):
            return [], ()
        latest = len(cuts) - (len(rooms) - rank)
        options = []
        for end in range(latest if rank == len(rooms) - 1 else start + 1, latest + 1):
            fills, counts = best(rank + 1, end)
            fill = (before[cuts[end]] - before[cuts[start]]) / max(1, rooms[rank])
            options.append((sorted([fill, *fills], reverse=True), (cuts[end] - cuts[start], *counts)))
        return min(options)

    return best(0, 0)[1]
