"""How many tokens a prefill chunk takes in the time that it is given."""

from bisect import bisect_left

from ..plan.budget import MIN_CHUNK
from ..plan.spec import ModelSpec
from .costs import CostModel, Shape

# Matrix kernels work in tiles of 32 or 64 rows, so other widths would pay for padding.
WIDTHS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 4097, 64))
_EFFICIENT = 2048  # tokens; a chunk is never made larger than this to save on fixed costs
TAIL = 1.1  # a chunk stretches this far rather than leave a short tail, which would cost a whole pass
_WHOLE_PROMPT = 1.5  # and this far to read a prompt at once, as one longer pause beats two
# The share of a chunk's time that may be fixed cost:
_OVERHEAD_BESIDE_STREAMS, _OVERHEAD_ALONE = 0.3, 0.02
# New requests, cancels and the watchdog all wait for a chunk's end, so more is borne as it gets this long.
_LONGEST_SECONDS, _OVERHEAD_WHEN_LONGEST = 15, 0.5
_OVERRUN = 1.25  # how far past its time a chunk beside streams may be at risk of running
_PROBE_TURN = 3  # while its fixed cost is in doubt, every so many chunks is half as wide


class ChunkSizer:
    def __init__(self, spec: ModelSpec, costs: CostModel) -> None:
        self._spec, self._costs, self._turns = spec, costs, 0

    def width(self, whole: Shape, seconds: float, beside_streams: bool, unstarted: bool) -> int:
        """The widest chunk that fits the time, widened until little of it is fixed cost."""
        stretch = _WHOLE_PROMPT if unstarted and beside_streams else TAIL
        self._turns += 1
        widths = [w for w in WIDTHS if MIN_CHUNK <= w < whole.width / TAIL and whole.rows * w <= WIDTHS[-1]]
        one_pass = whole.rows * whole.width <= WIDTHS[-1] * TAIL
        if not widths or (one_pass and self._fits(whole, seconds * stretch, beside_streams)):
            return whole.width
        shapes = [whole._replace(width=width) for width in widths]
        fitting = next((s.width for s in reversed(shapes) if self._fits(s, seconds, beside_streams)), 0)
        overhead = _OVERHEAD_BESIDE_STREAMS if beside_streams else _OVERHEAD_ALONE
        # Streams wait longer only for a fixed cost that is proven. That of latent attention is known.
        needs_proof = beside_streams and not self._spec.footprint.expansion_bytes
        for shape in shapes[bisect_left(widths, fitting) :]:
            if shape.rows * shape.width >= _EFFICIENT or not self._wasteful(shape, overhead):
                return shape.width
            if needs_proof and not self._wasteful(shape, overhead, beyond_doubt=True):
                # Chunks of one width cannot show their fixed cost. A narrower one can, and stalls no stream.
                half = WIDTHS[bisect_left(WIDTHS, shape.width // 2)]
                return shape.width if self._turns % _PROBE_TURN else half
        return whole.width

    def _fits(self, shape: Shape, seconds: float, beside_streams: bool) -> bool:
        """Beside streams, also if the estimate proves too low."""
        slack = seconds / self._costs.seconds(shape)
        return slack >= 1 and (not beside_streams or self._costs.error_factor(shape) <= slack * _OVERRUN)

    def _wasteful(self, shape: Shape, overhead: float, beyond_doubt: bool = False) -> bool:
        """Whether more than that share of its time is fixed cost."""
        # Compare a wider pass with the same end. Absorbed attention gains only from a much wider one.
        absorbed = shape.width < self._spec.footprint.absorbed_width
        times = max(2, _EFFICIENT // (shape.rows * shape.width)) if absorbed else 2
        wider = shape._replace(width=times * shape.width, context=shape.context - (times - 1) * shape.width)
        cost = self._costs.seconds(shape)
        growth = self._costs.seconds(wider) / cost
        if beyond_doubt:
            growth *= self._costs.error_factor(wider, over=shape) ** 2  # two standard errors
        fixed = (times - growth) / (times - 1)
        return fixed > max(overhead, _OVERHEAD_WHEN_LONGEST * (cost / _LONGEST_SECONDS) ** 3)
