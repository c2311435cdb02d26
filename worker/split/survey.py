"""`python -P -m mlxd.worker.split.survey`: reads a `Load` as JSON, and prints its model's `LayerSizes`.

It cuts a lazily loaded model as a rank would, so it reads no weights.
"""

import copy
import re
import sys
from pathlib import Path
from typing import Any, get_args

import msgspec

from ...protocol.commands import Load
from ...protocol.split import LayerSizes, SplitMode
from ..blas import load_fast_blas

load_fast_blas()  # before anything imports MLX

from ..model.checkpoint import load_lazily  # noqa: E402
from ..model.cutting import Place, embeddings_name, shard, splittable, takes_any_division, trunk_of  # noqa: E402
from ..model.measure import nbytes  # noqa: E402

_HEAD_COUNT = re.compile(r"(n|num)_(\w+_)?heads")


def survey(load: Load) -> LayerSizes:
    assert load.split
    count = len(load.split.nodes) + 1
    refusals: dict[SplitMode, str] = {}
    module, config = load_lazily(Path(load.folder), load)
    module, architecture = splittable(module), config.get("model_type")
    trunk = trunk_of(module)
    layers = [nbytes(layer.parameters()) for layer in trunk.layers]
    embedding = nbytes(trunk[embeddings_name(trunk)].parameters())
    other = nbytes(module.parameters()) - sum(layers) - embedding
    fixed, tied = (), []
    if not hasattr(trunk, "pipeline"):
        refusals["pipeline"] = f"mlx-lm has no pipeline for the architecture {architecture}"
    elif len(layers) < count:
        refusals["pipeline"] = f"its {len(layers)} layers are too few for {count} Macs"
    elif not takes_any_division(trunk):
        fixed = tuple(_own_division(load, Place(rank, count)) for rank in range(count))
    elif len(layers) - len(tied := _tied_layers(trunk)) < count:
        refusals["pipeline"] = f"its layers share caches, and make too few runs of their own for {count} Macs"
    if not hasattr(module, "shard"):
        refusals["tensor"] = f"mlx-lm has no tensor split for the architecture {architecture}"
    elif refusal := _try_sharding(module, count):
        refusals["tensor"] = refusal
    shard_bytes = nbytes([layer.parameters() for layer in trunk.layers])
    return LayerSizes(refusals, layers, embedding, other, shard_bytes, fixed, tied)


def _own_division(load: Load, place: Place) -> int:
    trunk = trunk_of(load_lazily(Path(load.folder), load)[0])
    trunk.pipeline(place)
    return sum(layer is not None for layer in trunk.layers)


def _tied_layers(trunk: Any) -> list[int]:
    """Those that read the cache of an earlier one, as in DeepSeek V4.1. A part must be able to run alone."""
    count, tied = len(trunk.layers), []
    for first in range(1, count):
        stage = copy.copy(trunk)
        stage.pipeline(Place(0, 2), [count - first, first])
        tied += [first] * bool(getattr(stage, "_shared_in", None))
    return tied


def _try_sharding(module: Any, count: int) -> str | None:
    """`shard()` rounds a count of heads down in silence, and the model fails only in its first pass."""
    counts = [
        (each, name, value)
        for each in module.modules()
        for name, value in vars(each).items()
        if _HEAD_COUNT.fullmatch(name) and type(value) is int
    ]
    failure = None
    try:
        shard(module, Place(0, count))
    except Exception as error:
        failure = f"its weights do not divide among {count} Macs: {error}"
    for owner, name, before in counts:
        after = getattr(owner, name)
        repeated = after == 1 and count % before == 0  # some give several ranks the same key-value head
        if before % count and not repeated and (failure or after != before):
            return f"its {before} heads ({name}) do not divide among {count} Macs"
    return failure


if __name__ == "__main__":
    try:
        layer_sizes = survey(msgspec.json.decode(sys.stdin.buffer.read(), type=Load))
    except Exception as error:
        layer_sizes = LayerSizes(dict.fromkeys(get_args(SplitMode), str(error)))
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(layer_sizes))
