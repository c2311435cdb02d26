"""How many tokens a prefill chunk takes.

A chunk is the widest that fits the time it is given. Where much of that time would be a pass's fixed cost, it
is widened as far as the faster prefill is worth the longer wait.
"""

from ...plan.footprint import MIN_CHUNK
from ...plan.spec import ModelSpec
from .costs import CostModel, Shape

# Matrix kernels work in tiles of 32 or 64 rows, so other widths would pay for padding.
WIDTHS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 4097, 64))
TAIL = 1.1  # a chunk stretches this far rather than leave a short tail, which would cost a whole pass
_WHOLE_PROMPT = 1.5  # beside streams, it stretches this far to take a whole prompt: one pause, not two
_OVERRUN = 1.25  # beside streams, a chunk must end within this factor of its time even if the estimate is low
# Widening. Each further second of a chunk must make prefill faster by this fraction:
_GAIN_ALONE = 0.01  # only new requests and cancels wait for the chunk
_GAIN_BESIDE_STREAMS = 0.1  # readers wait for it too
_WIDEST = 2048  # tokens; mlx-lm's own chunk, which spreads any fixed cost thinly enough
_LONGEST_SECONDS = 10  # an unload also waits for the chunk, and gives up after a minute


class ChunkSizer:
    def __init__(self, spec: ModelSpec, costs: CostModel) -> None:
        self._costs = costs
        self._latent_attention = bool(spec.footprint.expansion_bytes)

    def width(self, whole: Shape, seconds: float, beside_streams: bool, unstarted: bool) -> int:
        """How much of `whole` the next chunk takes. `unstarted` says that it is its prompts' first chunk."""
        widths = [w for w in WIDTHS if MIN_CHUNK <= w < whole.width / TAIL and whole.rows * w <= WIDTHS[-1]]
        stretch = _WHOLE_PROMPT if unstarted and beside_streams else TAIL
        one_pass = whole.rows * whole.width <= WIDTHS[-1] * TAIL
        if not widths or (one_pass and self._fits(whole, seconds * stretch, beside_streams)):
            return whole.width
        shapes = [whole._replace(width=width) for width in widths]
        fitting = next(
            (each for each in reversed(shapes) if self._fits(each, seconds, beside_streams)), shapes[0]
        )
        # Streams wait longer only where the fixed cost is certain: latent attention expands its whole cache.
        if beside_streams and not self._latent_attention:
            return fitting.width
        return self._widened(
            fitting, [*shapes, whole], _GAIN_BESIDE_STREAMS if beside_streams else _GAIN_ALONE
        )

    def _fits(self, shape: Shape, seconds: float, beside_streams: bool) -> bool:
        slack = seconds / self._costs.seconds(shape)
        return slack >= 1 and (not beside_streams or self._costs.error_factor(shape) <= slack * _OVERRUN)

    def _widened(self, fitting: Shape, shapes: list[Shape], gain: float) -> int:
        """The width with the least time for each token, after a penalty on the chunk's length."""
        costs = self._costs
        longest = max(_LONGEST_SECONDS, 2 * costs.seconds(fitting))  # a fixed cost alone can exceed the limit

        def allowed(shape: Shape) -> bool:
            wider = shape.width > fitting.width and shape.rows * shape.width <= _WIDEST * TAIL
            return wider and costs.seconds(shape) * costs.error_factor(shape) <= longest

        def penalized(shape: Shape) -> float:
            # Compare chunks that end at the same token, or the wider would be charged for more context.
            seconds = costs.seconds(shape._replace(context=fitting.context + fitting.width - shape.width))
            return seconds / shape.width * (1 + gain * seconds)

        return min([fitting, *filter(allowed, shapes)], key=penalized).width
