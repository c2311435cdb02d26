"""Temperature, top-k, top-p, min-p, and the sample itself.

The token is the one with the highest score after Gumbel noise is added. That noise depends only on
the seed, the choice, the position and the token's id, so neither the batch nor a draft can move it.
"""

from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..device import ON_METAL
from .draw import Draw, column, rows_of
from .largest import largest

_NUCLEUS_GUESS = 256  # nearly every nucleus is smaller
_GREEDY, _OPEN, _NUCLEUS = -1, -2, -3  # any other method is a value of top-k
_GOLDEN, _MIX_1, _MIX_2 = (mx.array(odd, mx.uint32) for odd in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35))


def choose(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    # Each method gets only its own rows, so that ties fall the same way in any batch.
    by_method: dict[int, list[int]] = defaultdict(list)
    for place, (settings, *_) in enumerate(draws):
        method = _GREEDY if settings.greedy else settings.top_k or (_NUCLEUS if settings.top_p < 1 else _OPEN)
        by_method[method].append(place)
    chosen = [
        _choose_by(method, rows_of(logits, places), [draws[place] for place in places])
        for method, places in by_method.items()
    ]
    if len(chosen) == 1:
        return chosen[0]
    order = np.argsort([place for places in by_method.values() for place in places])
    return mx.concatenate(chosen)[mx.array(order)]


def _choose_by(method: int, logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    if method == _GREEDY:
        return mx.argmax(logits, axis=1)
    temperature = column(draws, lambda settings: settings.temperature)
    if method == _OPEN:
        return _gumbel_max(logits / temperature, mx.arange(logits.shape[1], dtype=mx.uint32), draws)
    top_p = column(draws, lambda settings: settings.top_p if settings.top_p < 1 else 2)
    if method == _NUCLEUS:
        scores, tokens = _nucleus(logits / temperature, top_p)
    else:
        scores, tokens = largest(logits, method)
        scores = scores / temperature
        scores = _within_mass(scores, mx.softmax(scores, axis=1), top_p)
    return mx.take_along_axis(tokens, _gumbel_max(scores, tokens, draws)[:, None], axis=1)[:, 0]


def _nucleus(logits: mx.array, top_p: mx.array) -> tuple[mx.array, mx.array]:
    best = logits.max(axis=1, keepdims=True)
    total = mx.exp(logits - best).sum(axis=1, keepdims=True)

    def among(count: int) -> tuple[mx.array, mx.array]:
        scores, tokens = largest(logits, count)
        return _within_mass(scores, mx.exp(scores - best) / total, top_p), tokens

    # A full sort costs a GPU less than waiting to learn whether the guess was large enough.
    if not ON_METAL:
        scores, tokens = among(_NUCLEUS_GUESS)
        if mx.all(scores[:, -1] == -mx.inf).item():
            return scores, tokens
    return among(logits.shape[1])


def _within_mass(scores: mx.array, chances: mx.array, top_p: mx.array) -> mx.array:
    """Keep the fewest of the sorted scores whose chances reach `top_p`, and any that tie with them."""
    inside = mx.cumsum(chances, axis=1, inclusive=False) <= top_p
    lowest = mx.where(inside, scores, mx.inf).min(axis=1, keepdims=True)
    return mx.where(scores >= lowest, scores, -mx.inf)


def _gumbel_max(scores: mx.array, tokens: mx.array, draws: Sequence[Draw]) -> mx.array:
    if any(draw.settings.min_p for draw in draws):
        lowest = scores.max(axis=1, keepdims=True) + mx.log(column(draws, lambda settings: settings.min_p))
        scores = mx.where(scores >= lowest, scores, -mx.inf)
    keys = np.array([draw.settings.noise_key(draw.position) for draw in draws], np.uint64)
    low, high = keys.view(np.uint32).reshape(-1, 2).T[:, :, None]
    return mx.argmax(scores - mx.log(_exponential(tokens, mx.array(low), mx.array(high))), axis=1)


def _exponential(tokens: mx.array, low_key: mx.array, high_key: mx.array) -> mx.array:
    """Exponential noise from a hash of the token and a key, mixed as in MurmurHash3's last step."""
    bits = (tokens + low_key) * _GOLDEN
    bits = (bits ^ (bits >> 16) ^ high_key) * _MIX_1
    bits = (bits ^ (bits >> 13)) * _MIX_2
    # Small values decide the winner, and they keep all 32 bits in a float.
    below_zero = (bits.astype(mx.float32) + 0.5) * -(2.0**-32 * (1 - 2.0**-23))
    return -mx.log1p(below_zero)
