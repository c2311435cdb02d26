"""How long a step takes on this machine, learnt while serving. Chunks, drafts and batches all ask it.

    seconds = load * (curve(tokens in the pass) + the sum of coefficient * feature)

The curve is piecewise linear, because kernels change with the number of tokens. The features are the rows,
the context that they read, and a drafter's steps. All start as guesses, and are fitted to the latest timing
of each kind of step. When a kind that is well known gets slower or faster, that is put down to `load`.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..plan.footprint import MAX_PASS_WIDTH
from ..plan.spec import ModelSpec

_KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)  # past the last, every token costs the same
_FIRST_SLOPE = 1 / 16  # until measured: what one more token adds to the smallest pass
_HOST_BYTES = 4 << 20  # the host's work for one pass, as the bytes that could be read meanwhile
_EXPANSION_QUERIES = 400  # expanding a latent cache costs about as much as attending to it this many times
# Standard deviations of logarithms:
_PASS_DOUBT, _FIRST_SLOPE_DOUBT, _NEXT_SLOPE_DOUBT = 1.5, 1.5, 0.7
_NOISE, _AGEING = 0.04, 0.004  # of one timing, and what each change of kind adds to the older ones
_WORST_SURPRISE = 0.25  # one pass that was interrupted must not undo what many have shown
_STALL = 3  # a timing this many times its upper bound was held up by something else
_WELL_KNOWN, _LOAD_RATE = 8, 0.2
_NOTED_IN_A_RUN = 4  # one in so many
_MOST_KINDS, _ITERATIONS = 96, 12
_SHORT_CONTEXT = 256  # tokens; shorter ones are all of a kind
_WORTH_A_FIT = 0.02  # seconds that were mispredicted; a fit takes about a twentieth of that


class Shape(NamedTuple):
    rows: int
    width: int
    context: int  # of the longest row, before the pass
    drafter: str | None = None  # one that runs a network
    draft_steps: int = 0


@dataclass
class _Timing:
    shape: Shape
    log_seconds: float  # an average, carried over to the latest shape of its kind, at a load of 1
    count: int
    seen_at: int


class CostModel:
    def __init__(self, spec: ModelSpec) -> None:
        footprint, self._unit = spec.footprint, spec.pass_seconds
        weights = footprint.weight_bytes + _HOST_BYTES
        read = footprint.token_bytes / weights
        pair = spec.attention_share * footprint.weight_bytes / weights * _FIRST_SLOPE
        expand = _EXPANSION_QUERIES * pair if footprint.expansion_bytes else 0.0
        # A guess and its deviation for each feature, as fractions of the smallest pass.
        narrow = [(read, 5 * read), (expand, expand + 30 * pair), (pair, 3 * pair)]
        # Chunks of one width cannot tell these apart. Blaming the first leads to a wider chunk, which can.
        wide = [(expand, 3000 * pair), (pair, 5 * pair)]
        drafters = [(each.weight_share, each.weight_share) for each in spec.drafters]
        self._guesses, self._doubts = np.array([(0.0, 0.02), *narrow, *wide, *drafters]).T + 1e-15
        self._drafters = [each.name for each in spec.drafters]
        # What is fitted: how many deviations each parameter lies from its guess. Each slope follows the last.
        self._deviations = np.zeros(1 + len(_KNOTS) + len(self._guesses))
        self._slopes, self._linear = slice(1, 1 + len(_KNOTS)), slice(1 + len(_KNOTS), None)
        self._slope_doubts = np.tril(np.full((len(_KNOTS),) * 2, _NEXT_SLOPE_DOUBT))
        self._slope_doubts[:, 0] = _FIRST_SLOPE_DOUBT
        self._timings: dict[tuple[object, ...], _Timing] = {}  # by kind, the latest last
        self._load, self._changes, self._since_fit = 1.0, 0, 0.0
        self._last, self._repeats = Shape(0, 0, 0), 0
        self._unpack()

    def seconds(self, shape: Shape) -> float:
        return self._load * self._unloaded(shape)

    def merge_saving(self, merged: Shape, *parts: Shape) -> float:
        """The seconds that one pass saves over several, after its padding."""
        saving = sum(map(self.seconds, parts)) - self.seconds(merged)
        # A merge that is never tried is never timed, so a flaw in the curve must not forbid one.
        useful = sum(part.rows * part.width for part in parts)
        shared = sum(self._curve(part.rows * part.width) for part in parts) - self._curve(useful)
        return saving + self._load * self._pass_seconds * max(0.0, 0.5 - shared)

    def _unloaded(self, shape: Shape) -> float:
        extra = sum(map(float.__mul__, self._coefficients, self._features(shape)))
        return self._pass_seconds * (self._curve(shape.rows * shape.width) + extra)

    def _curve(self, tokens: int) -> float:
        knot = bisect_right(_KNOTS, tokens) - 1
        return self._at_knots[knot] + self._slope_values[knot] * (tokens - _KNOTS[knot])

    def _features(self, shape: Shape) -> list[float]:
        rows, width, context, drafter, steps = shape
        cached = rows * (context + width)
        # Narrow and wide passes run different attention kernels, so each has its own costs of context.
        if width <= MAX_PASS_WIDTH:
            features = [rows - 1, cached, cached * (width > 1), cached * (width - 1), 0, 0.0]
        else:
            features = [rows - 1, 0, 0, 0, cached, float(cached * width)]
        return features + [steps * self._curve(rows) if name == drafter else 0 for name in self._drafters]

    def _unpack(self) -> None:
        deviations = self._deviations
        slopes = _FIRST_SLOPE * np.exp(self._slope_doubts @ deviations[self._slopes])
        # Linear near the guess and exponential far from it, as a guess can be off a thousandfold.
        coefficients = self._guesses + self._doubts * np.sinh(deviations[self._linear])
        self._pass_seconds = self._unit * math.exp(_PASS_DOUBT * deviations[0])
        self._slope_values: list[float] = slopes.tolist()
        self._at_knots: list[float] = np.cumsum([1.0, *(slopes[:-1] * np.diff(_KNOTS))]).tolist()
        self._coefficients: list[float] = coefficients.tolist()

    def observe(self, shape: Shape, seconds: float) -> None:
        """Of a long run of like steps only some are noted: they teach little, and noting takes time."""
        alike = shape.width <= MAX_PASS_WIDTH and shape[:2] == self._last[:2] and shape[3:] == self._last[3:]
        self._last, self._repeats = shape, self._repeats + 1 if alike else 0
        self._since_fit += seconds
        if self._repeats < _WELL_KNOWN or not self._repeats % _NOTED_IN_A_RUN:
            self._note(shape, seconds)

    def _note(self, shape: Shape, seconds: float) -> None:
        """Average a timing into those of its kind, and fit again once the errors have paid for that."""
        rows, width, context, *drafter = shape
        narrow = width <= MAX_PASS_WIDTH
        # Squaring gives two classes for each doubling.
        kind = (
            (rows**2).bit_length(),
            width if narrow else -(width**2).bit_length(),
            (max(context, _SHORT_CONTEXT) ** 2).bit_length(),
        )
        kind, measured = (*kind, *drafter), math.log(max(seconds, 1e-6) / self._load)
        self._changes += kind != next(reversed(self._timings), None)
        predicted = math.log(self._unloaded(shape))
        if known := self._timings.pop(kind, None):
            expected = known.log_seconds + predicted - math.log(self._unloaded(known.shape))
            surprise, count = min(measured - expected, _WORST_SURPRISE), min(known.count + 1, 2 * _WELL_KNOWN)
            if narrow and known.count >= _WELL_KNOWN:
                self._load *= math.exp(_LOAD_RATE * surprise)
            # A first pass of its kind may have compiled kernels, so a much quicker second one replaces it.
            cold = known.count < _WELL_KNOWN and surprise < -_WORST_SURPRISE
            measured = expected + surprise / (1 if cold else count)
        else:
            count = 1
        self._timings[kind] = _Timing(shape, measured, count, self._changes)
        if len(self._timings) > _MOST_KINDS:
            del self._timings[next(iter(self._timings))]
        dropped = not narrow and self._drop_stalls(shape, measured)
        if dropped or abs(measured - predicted) * self._since_fit > _WORTH_A_FIT:
            self._since_fit = 0.0
            self._fit()

    def _drop_stalls(self, chunk: Shape, log_seconds: float) -> bool:
        """Forget first timings that this chunk proves too slow. Says whether there were any.

        Cost grows no faster than tokens times context. A kind that stalled once, as when the weights had been
        paged out, would otherwise look so slow that it was never run, and so never timed, again.
        """

        def bound(shape: Shape) -> float:
            tokens = max(1, shape.rows * shape.width / (chunk.rows * chunk.width))
            context = max(1, (shape.context + shape.width) / (chunk.context + chunk.width))
            return log_seconds + math.log(_STALL * tokens * context)

        stalls = [
            kind
            for kind, timing in self._timings.items()
            if timing.count == 1 and not timing.shape.drafter and timing.log_seconds > bound(timing.shape)
        ]
        for kind in stalls:
            del self._timings[kind]
        return bool(stalls)

    def _fit(self) -> None:
        """Gauss-Newton on the logarithms of the timings, with the guesses as a prior."""
        timings = list(self._timings.values())
        measured = np.array([timing.log_seconds for timing in timings])
        variance = np.array(
            [_NOISE**2 / t.count + _AGEING**2 * (1 + self._changes - t.seen_at) for t in timings]
        )
        tokens = np.array([[timing.shape.rows * timing.shape.width] for timing in timings])
        in_interval = np.clip(tokens - _KNOTS, 0, np.diff([*_KNOTS, np.inf]))
        features = np.array([self._features(timing.shape) for timing in timings])
        deviations, linear = self._deviations, self._linear
        floor = np.full(len(deviations), -np.inf)
        floor[linear] = np.arcsinh(-self._guesses / self._doubts)  # where a coefficient is 0
        for iteration in range(_ITERATIONS):
            by_slope = in_interval * self._slope_values
            total = 1 + by_slope.sum(axis=1, keepdims=True) + (features @ self._coefficients)[:, None]
            error = measured - np.log(self._pass_seconds * total[:, 0])
            by_feature = features * self._doubts * np.cosh(deviations[linear])
            jacobian = np.hstack([_PASS_DOUBT * total, by_slope @ self._slope_doubts, by_feature]) / total
            weighted = jacobian.T / np.maximum(variance, np.sqrt(variance) * abs(error) / 2)  # Huber's loss
            descent = weighted @ error - deviations
            free = (deviations > floor) | (descent > 0)
            step = np.linalg.solve(weighted[free] @ jacobian[:, free] + np.eye(free.sum()), descent[free])
            step /= max(1.0, abs(step).max()) * (1 + iteration / _ITERATIONS)  # or it may swing about a bound
            deviations[free] += step
            np.maximum(deviations, floor, out=deviations)
            self._unpack()
            if abs(jacobian[:, free] @ step).max() < _NOISE / 4:
                return
