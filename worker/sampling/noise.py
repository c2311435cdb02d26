"""Gumbel noise as a hash of seed, choice, position and token id, so no batch or draft can move it."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..device import ON_METAL
from .draw import Draw

_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)  # the golden ratio's, and those that end MurmurHash3
_BELOW_ONE = 2.0**-32 * (1 - 2.0**-23)


def noise_for(tokens: mx.array, draws: Sequence[Draw]) -> mx.array:
    return _gumbel(mx, tokens, draws)


def noise_for_all(width: int, draws: Sequence[Draw]) -> mx.array:
    # NumPy's logarithms are vectorized, and those of MLX's CPU build are not.
    library: Any = mx if ON_METAL else np
    return mx.array(_gumbel(library, library.arange(width, dtype=library.uint32), draws))


def _gumbel(library: Any, tokens: Any, draws: Sequence[Draw]) -> Any:
    keys = np.array([draw.settings.noise_key(draw.position) for draw in draws], np.uint64)
    low, high = map(library.array, keys.view(np.uint32).reshape(-1, 2).T[:, :, None])
    first, second, third = (library.array(odd, library.uint32) for odd in _MULTIPLIERS)
    bits = (tokens + low) * first
    bits = (bits ^ (bits >> 16) ^ high) * second
    bits = (bits ^ (bits >> 13)) * third
    # Small values decide the winner, and they keep all 32 bits in a float.
    uniform = (bits.astype(library.float32) + 0.5) * _BELOW_ONE
    return -library.log(-library.log1p(-uniform))
