"""Gumbel noise as a hash of seed, choice, position and token id, so no batch or draft can move it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np
from xxhash import xxh3_64_intdigest

from ...model.device import ON_GPU
from ...plan.sampling import SampleRequest

_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)  # the golden ratio's, and those that end MurmurHash3
_BELOW_ONE = 2.0**-32 * (1 - 2.0**-23)


def noise_for(tokens: mx.array, requests: Sequence[SampleRequest]) -> mx.array:
    return _gumbel(mx, tokens, requests)


def noise_for_all(width: int, requests: Sequence[SampleRequest]) -> mx.array:
    # NumPy's logarithms are vectorized, and those of MLX's CPU build are not.
    library: Any = mx if ON_GPU else np
    return mx.array(_gumbel(library, library.arange(width, dtype=library.uint32), requests))


@cache
def _multipliers(library: Any) -> list[Any]:
    return [library.array(odd, library.uint32) for odd in _MULTIPLIERS]


def _gumbel(library: Any, tokens: Any, requests: Sequence[SampleRequest]) -> Any:
    keys = np.array([xxh3_64_intdigest(r.position.to_bytes(8), r.noise_stream) for r in requests], np.uint64)
    halves = library.array(keys.view(np.uint32).reshape(-1, 2))
    first, second, third = _multipliers(library)
    bits = (tokens + halves[:, :1]) * first
    bits = (bits ^ (bits >> 16) ^ halves[:, 1:]) * second
    bits = (bits ^ (bits >> 13)) * third
    # The smallest uniform values give the largest noise, and a float32 keeps all their bits.
    negated_uniform = (bits.astype(library.float32) + 0.5) * -_BELOW_ONE
    return -library.log(-library.log1p(negated_uniform))
