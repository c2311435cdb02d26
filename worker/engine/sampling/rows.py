"""Arrays with one row for each position that is sampled."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from ...plan.sampling import SampleRequest, SamplingParams


def column(requests: Sequence[SampleRequest], value: Callable[[SamplingParams], float]) -> mx.array:
    return mx.array([[float(value(request.params))] for request in requests])


def take_rows(array: mx.array, rows: list[int]) -> mx.array:
    """`rows` is ascending."""
    return array if len(rows) == array.shape[0] else array[mx.array(rows)]
