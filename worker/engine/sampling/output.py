"""Sampled tokens on their way from the device, with log probabilities for the positions that want them."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import mlx.core as mx
import numpy as np

from ...model.device import ON_GPU
from ...plan.ops import Result
from ...plan.sampling import Logprobs, SampleRequest
from .chain import process
from .choice import choose, is_clear_winner
from .rows import take_rows
from .top_k import top_k


class SamplerOutput:
    def __init__(self, logits: mx.array, requests: Sequence[SampleRequest], inputs: mx.array) -> None:
        processed = process(logits, requests, inputs)
        self.tokens = choose(processed, requests)
        self._checked = checked = [row for row, each in enumerate(requests) if each.check_clear_winner]
        self._clear: list[mx.array] = []
        if checked:
            self._clear = [is_clear_winner(take_rows(processed, checked), [requests[row] for row in checked])]
        self._rows = [row for row, request in enumerate(requests) if request.num_logprobs is not None]
        self._logprobs: list[mx.array] = []
        if self._rows:
            wanted = take_rows(logits, self._rows).astype(mx.float32)
            sampled = mx.take_along_axis(wanted, take_rows(self.tokens, self._rows)[:, None], axis=1)
            values, tokens = top_k(wanted, max(request.num_logprobs or 1 for request in requests))
            # NumPy's exponential is vectorized, and that of MLX's CPU build is not.
            self._logprobs = [sampled, tokens, values, mx.logsumexp(wanted, axis=1) if ON_GPU else wanted]

    def arrays(self) -> list[mx.array]:
        return [self.tokens, *self._clear, *self._logprobs]

    def read_into(self, result: Result) -> None:
        """Wait for the device."""
        tokens: Any = self.tokens.tolist()
        result.tokens = tokens
        if self._checked:
            result.clear_winners = set(compress(self._checked, np.asarray(self._clear[0])))
        if self._rows:
            result.logprobs = self._read_logprobs()

    def _read_logprobs(self) -> dict[int, Logprobs]:
        sampled, ids, values, total = map(np.asarray, self._logprobs)
        if not ON_GPU:
            # Row by row, so that each stays in the processor's cache.
            sums = [np.exp(row - best).sum() for row, best in zip(total, values[:, 0], strict=True)]
            total = values[:, 0] + np.log(sums)
        rows = zip(
            self._rows,
            (sampled[:, 0] - total).tolist(),
            ids.tolist(),
            (values - total[:, None]).tolist(),
            strict=True,
        )
        return {row: Logprobs(value, list(zip(*top, strict=True))) for row, value, *top in rows}
