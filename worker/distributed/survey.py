"""`python -P -m mlxd.worker.distributed.survey`: reads a `Load` as JSON, and prints its model's `LayerSizes`.

It cuts a lazily loaded model as a rank would, so it reads no weights.
"""

import sys
from pathlib import Path
from typing import get_args

import msgspec

from ...protocol.commands import Load
from ...protocol.split import LayerSizes, SplitMode
from ..runtime.blas import load_fast_blas

load_fast_blas()  # before anything imports MLX

from ..model.hooks import split  # noqa: E402
from ..model.loading import load_lazily  # noqa: E402
from ..model.measure import nbytes  # noqa: E402


def survey(load: Load) -> LayerSizes:
    assert load.split
    count = len(load.split.nodes) + 1
    refusals: dict[SplitMode, str] = {}
    module, config = load_lazily(Path(load.folder), load)
    parts, architecture = split.splittable(module), config.get("model_type")
    module, decoder = parts.module, parts.decoder
    layers = [nbytes(layer.parameters()) for layer in parts.layers]
    embedding = nbytes(parts.embeddings.parameters())
    other = nbytes(module.parameters()) - sum(layers) - embedding
    fixed, tied = (), []
    if not hasattr(decoder, "pipeline"):
        refusals["pipeline"] = f"mlx-lm has no pipeline for the architecture {architecture}"
    elif len(layers) < count:
        refusals["pipeline"] = f"its {len(layers)} layers are too few for {count} Macs"
    elif not split.takes_any_division(decoder):
        fixed = tuple(_own_division(load, split.Place(rank, count)) for rank in range(count))
    elif len(layers) - len(tied := split.tied_layers(decoder)) < count:
        refusals["pipeline"] = f"its layers share caches, and make too few runs of their own for {count} Macs"
    if not hasattr(module, "shard"):
        refusals["tensor"] = f"mlx-lm has no tensor split for the architecture {architecture}"
    elif refusal := split.try_sharding(module, count):
        refusals["tensor"] = refusal
    shard_bytes = nbytes([layer.parameters() for layer in decoder.layers])
    return LayerSizes(refusals, layers, embedding, other, shard_bytes, fixed, tied)


def _own_division(load: Load, place: split.Place) -> int:
    decoder = split.splittable(load_lazily(Path(load.folder), load)[0]).decoder
    decoder.pipeline(place)
    return sum(layer is not None for layer in decoder.layers)


if __name__ == "__main__":
    try:
        layer_sizes = survey(msgspec.json.decode(sys.stdin.buffer.read(), type=Load))
    except Exception as error:
        layer_sizes = LayerSizes(dict.fromkeys(get_args(SplitMode), str(error)))
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(layer_sizes))
