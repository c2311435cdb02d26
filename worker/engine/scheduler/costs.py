"""How long a pass takes on this machine, learnt while serving. Chunks, drafts and batches are priced by it.

    seconds = scale * (table[tokens in the pass] + the sum of weight * feature)

The table is interpolated and need not rise, because kernels change with the number of tokens. The features
are the rows, the positions that are sampled, the context that is attended to, and a drafter's steps. Entries
and weights are in units of a one-token pass. Each starts as a guess with a standard deviation.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from ...plan.footprint import MAX_PASS_WIDTH
from ...plan.spec import ModelSpec
from .kalman import KalmanFilter, Vector

# The table's entries lie close where drafts are priced. The last is so far out that it sets the cost of each
# token in any chunk.
_TOKENS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 64, 2**32)
_CHEAPEST = 0.5  # no entry is less: every pass reads the weights that a one-token pass reads
# The first guess is a straight line. On Macs a further token adds between 0.02 and 0.3 of a one-token pass.
_SLOPE, _SLOPE_DEVIATION = 1 / 16, 0.1
_BEND_DEVIATION = 0.02  # of the slope's change at each entry, so that one timing also informs those near it
_ENTRY_DEVIATION = 0.1  # of an entry alone, as a fraction of it, for a step from one kernel to another
_HOST_BYTES = 4 << 20  # the host's work for one pass, as the bytes that could be read meanwhile
_EXPANSION_QUERIES = 400  # expanding a latent cache costs about as much as attending to it this many times
_REPEATS_PER_UPDATE = 4  # a run of like steps teaches little, and an update takes the host about 25 µs
_MOSTLY_PADDING = 2  # a batch this many times as long as its mean row reads more padding than context
_LEAST_SAVING = 0.5  # of a one-token pass: what any merge saves at least, as it reads the weights only once


class Shape(NamedTuple):
    """All that the time of a pass depends on."""

    rows: int
    width: int  # tokens in each row, padding included
    context: int  # of each row before the pass, padding included
    prefill: bool = False  # then only each row's last token is sampled
    drafter: str | None = None  # one that runs a network
    draft_steps: int = 0


class CostModel:
    def __init__(self, spec: ModelSpec) -> None:
        self._drafters = [each.name for each in spec.drafters]
        self._absorbed_width = spec.footprint.absorbed_width
        table, table_covariance = _table_prior()
        weights, deviations = np.array(_feature_priors(spec)).T
        covariance = np.diag(np.pad(deviations**2, (len(table), 0)))
        covariance[: len(table), : len(table)] = table_covariance
        floors = np.repeat([_CHEAPEST, 0], [len(table), len(weights)])
        self._filter = KalmanFilter(spec.pass_seconds, np.concatenate([table, weights]), covariance, floors)
        self._last: Shape | None = None  # of the last pass, without its context
        self._repeats = 0

    def seconds(self, shape: Shape) -> float:
        return self._filter.predict(self._features(shape))

    def error_factor(self, shape: Shape, over: Shape | None = None) -> float:
        """One standard error of a shape's seconds, or of their ratio to another shape's, as a factor."""
        return 1 + self._filter.standard_error(self._features(shape), over and self._features(over))

    def merge_saving(self, merged: Shape, *parts: Shape) -> float:
        """The seconds that one padded pass saves over several."""
        seconds = self.seconds(merged)
        width = sum(part.rows * part.width for part in parts) // merged.rows
        context = sum(part.rows * part.context for part in parts) // merged.rows
        unpadded = merged._replace(width=width, context=context)
        if not merged.prefill and merged.context > _MOSTLY_PADDING * context:
            # Padded batches never split, so a merge that is mostly padding must pay even if this is too low.
            seconds *= self.error_factor(merged, over=unpadded)
        padding = seconds - self.seconds(unpadded)
        # A merge that is never tried is never timed, so no flaw in the table may forbid one that pads little.
        return max(sum(map(self.seconds, parts)) - seconds, _LEAST_SAVING * self._filter.scale - padding)

    def observe(self, shape: Shape, seconds: float) -> None:
        last, self._last = self._last, shape._replace(context=0)
        self._repeats = self._repeats + 1 if self._last == last and not shape.prefill else 0
        skipped = self._repeats > _REPEATS_PER_UPDATE and self._repeats % _REPEATS_PER_UPDATE
        # The very first pass may page the weights in, and the filter has no timing yet by which to doubt it.
        cold = last is None and seconds > self.seconds(shape)
        if skipped or cold or seconds <= 0:
            return
        if not self._repeats:
            self._filter.age()
        self._filter.update(self._features(shape), seconds)

    def _features(self, shape: Shape) -> Vector:
        """Each table entry's share in the interpolation, and then the features of `_feature_priors`."""
        rows, width, context, prefill, drafter, steps = shape
        table, below = [0.0] * len(_TOKENS), bisect_right(_TOKENS, rows * width) - 1
        share = (rows * width - _TOKENS[below]) / (_TOKENS[below + 1] - _TOKENS[below])
        table[below : below + 2] = 1 - share, share
        cached, sampled = rows * (context + width), rows if prefill else rows * width
        # Latent attention pays for each query until it is cheaper to expand its cache once.
        expanded = cached * (width > 1) * min(1.0, width / self._absorbed_width)
        # Narrow and wide passes run different attention kernels, so each has its own costs of context.
        if width <= MAX_PASS_WIDTH:
            attention = [cached, expanded, cached * (width - 1), 0, 0]
        else:
            attention = [0, 0, 0, expanded, cached * width]
        drafting = [steps * (1 + _SLOPE * (rows - 1)) * (name == drafter) for name in self._drafters]
        return np.array([*table, rows - 1, sampled - 1, *attention, *drafting])


def _table_prior() -> tuple[Vector, Vector]:
    """The guess at each entry, and their covariance."""
    tokens = np.array(_TOKENS, float)
    guesses = 1 + _SLOPE * (tokens - 1)
    # A change of slope at one entry (a column) moves each later entry (a row) by its distance from there.
    bends = np.maximum(tokens[:, None] - tokens, 0) * _BEND_DEVIATION
    bends[:, 0] *= _SLOPE_DEVIATION / _BEND_DEVIATION
    alone = _ENTRY_DEVIATION * guesses * (tokens > 1)  # the first entry is the unit
    return guesses, bends @ bends.T + np.diag(alone**2)


def _feature_priors(spec: ModelSpec) -> list[tuple[float, float]]:
    """A guess and a standard deviation for each feature's weight.

    A guess is the bytes that the feature reads or its arithmetic, beside those of the model's weights. The
    deviations are wide, as experts read few of their weights and kernels seldom reach the machine's limits.
    """
    footprint = spec.footprint
    pass_bytes = footprint.weight_bytes + _HOST_BYTES
    logits, cached = 4 * footprint.vocabulary_size / pass_bytes, footprint.token_bytes / pass_bytes
    query = _SLOPE * spec.attention_share * footprint.weight_bytes / pass_bytes
    expansion = _EXPANSION_QUERIES * query if footprint.expansion_bytes else 0.0
    return [
        (0.0, 0.02),  # a row
        (logits, 30 * logits),  # a sampled position
        # A cached token in a narrow pass: reading it, expanding it, and each further query.
        (cached, 5 * cached),
        (expansion, expansion + 100 * query),
        (query, 3 * query),
        # A cached token in a chunk: once for the pass, and for each query. Chunks of one width cannot tell
        # these apart, so the first has by far the wider deviation and takes the blame for slow chunks. That
        # leads to a wider chunk, whose timing does tell them apart.
        (expansion, 3000 * query),
        (query, 5 * query),
        *((each.weight_share, each.weight_share) for each in spec.drafters),
    ]
