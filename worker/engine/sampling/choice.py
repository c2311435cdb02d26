"""Temperature, top-k, top-p, min-p, and the sample itself.

The token is the one with the highest score after Gumbel noise is added.
"""

from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ...model.device import ON_GPU
from ...plan.sampling import SampleRequest
from .noise import noise_for, noise_for_all
from .rows import column, take_rows
from .top_k import top_k

_NUCLEUS_GUESSES = (256, 4096)  # most nuclei are smaller than the first, and nearly all than the second
_ROUNDING = 1e-3  # scores this close may change places in another kernel
_GREEDY, _UNTRUNCATED, _NUCLEUS = -1, -2, -3  # any other method is a value of top-k


def choose(logits: mx.array, requests: Sequence[SampleRequest]) -> mx.array:
    # Each method gets only its own rows, so that ties fall the same way in any batch.
    by_method: dict[int, list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        params = request.params
        method = (
            _GREEDY if params.greedy else params.top_k or (_NUCLEUS if params.top_p < 1 else _UNTRUNCATED)
        )
        by_method[method].append(row)
    chosen = [
        _choose_by(method, take_rows(logits, rows), [requests[row] for row in rows])
        for method, rows in by_method.items()
    ]
    if len(chosen) == 1:
        return chosen[0]
    order = np.argsort([row for rows in by_method.values() for row in rows])
    return mx.concatenate(chosen)[mx.array(order)]


def is_clear_winner(logits: mx.array, requests: Sequence[SampleRequest]) -> mx.array:
    """Whether each row's likeliest token is chosen whichever other tokens are masked.

    No truncation drops the likeliest token. So it is enough that, after the noise, it beats all the others.
    """
    scores = _tempered(logits, requests)
    noisy = scores + noise_for_all(scores.shape[1], requests)
    best = mx.argmax(scores, axis=1, keepdims=True)
    near_best = [each >= mx.take_along_axis(each, best, axis=1) - _ROUNDING for each in (scores, noisy)]
    return (near_best[0] | near_best[1]).sum(axis=1) == 1


def _choose_by(method: int, logits: mx.array, requests: Sequence[SampleRequest]) -> mx.array:
    if method == _GREEDY:
        return mx.argmax(logits, axis=1)
    if method == _UNTRUNCATED:
        return _gumbel_max(_tempered(logits, requests), noise_for_all(logits.shape[1], requests), requests)
    if method == _NUCLEUS:
        scores, tokens = _nucleus(_tempered(logits, requests), _top_p(requests))
    else:
        scores, tokens = top_k(logits, method)
        scores = _tempered(scores, requests)
        if any(request.params.top_p < 1 for request in requests):
            scores = _within_mass(scores, mx.softmax(scores, axis=1), _top_p(requests))
    best = _gumbel_max(scores, noise_for(tokens, requests), requests)
    return mx.take_along_axis(tokens, best[:, None], axis=1)[:, 0]


def _tempered(logits: mx.array, requests: Sequence[SampleRequest]) -> mx.array:
    if all(request.params.temperature == 1 for request in requests):
        return logits
    return logits / column(requests, lambda params: params.temperature)


def _top_p(requests: Sequence[SampleRequest]) -> mx.array:
    return column(
        requests, lambda params: params.top_p if params.top_p < 1 else 2
    )  # rounded sums can exceed 1


def _nucleus(logits: mx.array, top_p: mx.array) -> tuple[mx.array, mx.array]:
    best = logits.max(axis=1, keepdims=True)
    total = mx.exp(logits - best).sum(axis=1, keepdims=True)

    def among(count: int) -> tuple[mx.array, mx.array]:
        scores, tokens = top_k(logits, count)
        return _within_mass(scores, mx.exp(scores - best) / total, top_p), tokens

    # A full sort costs a GPU less than waiting to learn whether a guess was large enough.
    if not ON_GPU:
        for guess in _NUCLEUS_GUESSES:
            scores, tokens = among(guess)
            if mx.all(scores[:, -1] == -mx.inf).item():
                return scores, tokens
    return among(logits.shape[1])


def _within_mass(scores: mx.array, chances: mx.array, top_p: mx.array) -> mx.array:
    """Keep the fewest of the sorted scores whose chances reach `top_p`, and any that tie with them."""
    inside = mx.cumsum(chances, axis=1, inclusive=False) <= top_p
    lowest = mx.where(inside, scores, mx.inf).min(axis=1, keepdims=True)
    return mx.where(scores >= lowest, scores, -mx.inf)


def _gumbel_max(scores: mx.array, noise: mx.array, requests: Sequence[SampleRequest]) -> mx.array:
    if any(request.params.min_p for request in requests):
        lowest = scores.max(axis=1, keepdims=True) + mx.log(column(requests, lambda params: params.min_p))
        scores = mx.where(scores >= lowest, scores, -mx.inf)
    return mx.argmax(scores + noise, axis=1)
