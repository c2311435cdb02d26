"""Sampled tokens on their way from the device, with log probabilities for the positions that want them."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..plan.sampling import Logprobs, SampleRequest
from .chain import sample
from .rows import take_rows
from .top_k import top_k


class SamplerOutput:
    def __init__(self, logits: mx.array, requests: Sequence[SampleRequest], inputs: mx.array) -> None:
        self.tokens = sample(logits, requests, inputs)
        self._rows = [row for row, request in enumerate(requests) if request.num_logprobs is not None]
        self._logprobs: list[mx.array] = []
        if self._rows:
            wanted = take_rows(logits, self._rows).astype(mx.float32)
            total = mx.logsumexp(wanted, axis=1, keepdims=True)
            sampled = mx.take_along_axis(wanted, take_rows(self.tokens, self._rows)[:, None], axis=1)
            values, tokens = top_k(wanted, max(request.num_logprobs or 1 for request in requests))
            self._logprobs = [(sampled - total)[:, 0], tokens, values - total]

    def arrays(self) -> list[mx.array]:
        return [self.tokens, *self._logprobs]

    def read(self) -> tuple[list[int], dict[int, Logprobs]]:
        """Wait for the device."""
        lists: list[Any] = [array.tolist() for array in self.arrays()]
        rows = zip(self._rows, *lists[1:], strict=True)
        return lists[0], {row: Logprobs(value, list(zip(*top, strict=True))) for row, value, *top in rows}
