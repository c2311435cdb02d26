"""Turns a model into a miniature of itself, on which the load-time checks are exact and cheap.

The checks ask whether the model's code works with the engine's caches, which does not depend on its weights.
So the miniature keeps all of the code, and changes three things:

- Windows and sparse budgets shrink to a few tokens, so that a short prompt passes their edges.
- Each weight matrix gives way to a fixed random map in float32. 16-bit rounding would hide a small fault, and
  float32 copies of the real weights would not fit in memory.
- Norms get weights of one. Large trained ones, as in Gemma, would amplify rounding into a false fault.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import is_dataclass
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .parts import ModelParts, is_expert_projection, is_norm
from .replace import Proxy, Replacement, proxied, replaced

SMALL_LIMIT = 4  # tokens
WINDOW = re.compile(r"\w*window(_size)?")
# A budget in blocks becomes two blocks of two tokens.
_BUDGETS = {
    "index_topk": SMALL_LIMIT,
    "attention_chunk_size": SMALL_LIMIT,
    "index_topk_blocks": 2,
    "index_block_size": 2,
    "block_topk": 2,
}
INDEXER_HEADS = re.compile("index(er)?_n_heads")  # of the indexer that chooses sparse attention's keys
_LINEAR = (nn.Linear, nn.QuantizedLinear)
_SHARDED = ("ShardedLinear", "ShardedToAllLinear")  # the ends of the names of MLX's layers for tensor splits


def miniature(parts: ModelParts) -> AbstractContextManager[None]:
    random_map = cache(_random_map)  # freed with the miniature

    def project(name: str, layer: Any, x: mx.array, indices: mx.array | None = None, **_: Any) -> mx.array:
        """Each output is one of the inputs times a factor, so no matrix is read or made."""
        sources, factors = random_map(name, x.shape[-1], layer.weight.shape[-2])
        outputs = mx.take(x, sources, axis=-1) * factors
        # All experts are alike, so a near-tie between two of them changes nothing.
        return outputs if indices is None else outputs + mx.zeros((*indices.shape, 1, 1))

    stand_ins: list[Replacement] = []
    for owner, key, layer in parts.places():
        if type(layer) in (nn.Embedding, nn.QuantizedEmbedding):
            table: Any = Proxy(layer, lambda table, tokens: table(tokens).astype(mx.float32))
            table.as_linear = partial(project, "output", layer)
            stand_ins.append((owner, key, table))
        elif type(layer) in _LINEAR or type(layer).__name__.endswith(_SHARDED) or is_expert_projection(layer):
            stand_ins.append(proxied(owner, key, partial(project, str(key))))
        elif key == "weight" and is_norm(owner):
            stand_ins.append((owner, key, mx.ones(layer.shape)))
    return replaced(*small_limits(parts.module), *stand_ins)


def small_limits(module: Any) -> Iterator[Replacement]:
    """A model keeps copies of each limit in its modules and its configs, and all of them must shrink."""
    sizes = [
        (holder, name, size)
        for holder, name, size in _sizes(module)
        if size > _BUDGETS.get(name, SMALL_LIMIT)
    ]
    windows = {size for _, name, size in sizes if WINDOW.fullmatch(name)}
    for holder, name, size in sizes:
        if name in _BUDGETS:
            yield holder, name, _BUDGETS[name]
        elif WINDOW.fullmatch(name):  # two copies that differ by one must still do so
            yield holder, name, SMALL_LIMIT + (size - 1 in windows)


def largest_size(module: Any, names: re.Pattern[str]) -> int:
    """Of the model's settings that have such a name, or 0 if it has none."""
    return max((size for _, name, size in _sizes(module) if names.fullmatch(name)), default=0)


def _sizes(module: Any) -> list[tuple[Any, str, int]]:
    holders = {id(holder): holder for each in module.modules() for holder in _with_configs(each)}
    fields = ((holder, *field) for holder in holders.values() for field in vars(holder).items())
    return [(holder, name, size) for holder, name, size in fields if type(size) is int]


def _with_configs(holder: Any) -> Iterator[Any]:
    yield holder
    for value in vars(holder).values():
        if is_dataclass(value):
            yield from _with_configs(value)


def _random_map(name: str, inputs: int, outputs: int) -> tuple[mx.array, mx.array]:
    one, other = mx.random.split(mx.random.key(zlib.crc32(name.encode())))
    return mx.random.randint(0, inputs, (outputs,), key=one), mx.random.uniform(-1, 1, (outputs,), key=other)
