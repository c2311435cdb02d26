"""The shapes of real models in 4 bits, and what their passes take on a Mac.

The curves join public reports from several Macs and engines, so trust their shape and not their digits.
"""

from dataclasses import dataclass, replace

import numpy as np

from mlxd.worker.plan.footprint import MAX_PASS_WIDTH, NARROW_WIDTH, WINDOW_SLACK, Footprint
from mlxd.worker.plan.spec import DrafterSpec, ModelSpec

_HALF = 2  # bytes
_FUSED_HEAD_SIZES = (64, 128)
_PROBE_READS_HIGH = 4  # Metal holds the buffers of several small layers at once


def working_set(gigabytes: int) -> int:
    """Metal's recommended working set on macOS 15. Later versions allow somewhat more."""
    return gigabytes * 2**30 * 2 // 3


@dataclass(frozen=True)
class Curve:
    pass_ms: tuple[tuple[int, float], ...]  # by the tokens in a pass, padding included
    tile: int  # a matrix kernel pads its tokens to a multiple of this
    # Seconds for each token of context:
    read: float  # to read it
    pair: float  # for each query that attends to it
    expand: float = 0.0  # once in any pass wider than one token
    absorbed: int = 1  # up to this width, a pass pays only its share of that

    def seconds(self, rows: int, width: int, context: int) -> float:
        tokens, ms = zip(*self.pass_ms, strict=True)
        count = rows * width
        count += -count % self.tile if count > self.tile // 2 else 0
        weights = np.interp(count, tokens, ms) + max(0, count - tokens[-1]) * ms[-1] / tokens[-1]
        expansion = (width > 1) * min(1, width / self.absorbed) * self.expand
        attention = rows * context * (max(self.read, width * self.pair) + expansion)
        return float(weights) / 1e3 + attention


CURVES = {
    "experts": Curve(((1, 10), (4, 18), (10, 33), (64, 66), (2048, 532)), 1, 4e-8, 4.1e-9),
    "dense": Curve(((1, 46), (4, 63), (10, 133), (32, 162), (2048, 10368)), 32, 1.9e-7, 4e-8),
    "latent": Curve(((1, 16), (4, 29), (10, 53), (64, 143), (2048, 2127)), 1, 1.5e-7, 1.6e-7, 7.2e-5),
    # A dense model on a base chip, where each of the first tokens of a pass is dear.
    "small": Curve(((1, 50), (4, 120), (16, 260), (2048, 11000)), 1, 1.3e-6, 9e-8),
    "cpu": Curve(((1, 78), (4, 79), (10, 118), (64, 374), (2048, 11000)), 1, 1e-5, 1e-6),
    # A model so small that the host's work is most of a pass.
    "tiny": Curve(((1, 1), (14, 2.2), (2048, 60)), 1, 7e-8, 2e-8),
    # The matrix kernel takes over at two tokens, and costs more there than two passes of the vector kernel.
    "step": Curve(((1, 10), (2, 25), (16, 30), (2048, 1500)), 1, 4e-8, 4e-9),
    # A matrix kernel takes over at six tokens, and is cheaper there than the vector kernel is at five.
    "dip": Curve(((1, 20), (5, 60), (6, 36), (16, 48), (32, 70), (2048, 3000)), 1, 1e-7, 2e-8),
}
# Invented shapes that the cost model was not designed on. Do not tune it to them.
HELD_OUT = {
    # A cliff between 8 and 9 tokens, and tiles of 128.
    "cliff": Curve(((1, 25), (8, 31), (9, 85), (64, 110), (128, 190), (2048, 2900)), 128, 1e-7, 1.5e-8),
    # Chunks past 512 tokens outgrow a hardware cache, and each further token costs twice as much.
    "convex": Curve(((1, 14), (3, 30), (24, 45), (512, 300), (2048, 2000)), 1, 6e-8, 6e-9),
    # A slow link adds 120 ms to every pass, so 100 tokens cost little more than one. Context is dear to read.
    "flat": Curve(((1, 120), (100, 135), (400, 330), (2048, 1100)), 1, 4e-6, 1e-8),
}


@dataclass(frozen=True)
class Architecture:
    curve: Curve
    weights: float  # GB, of the text model
    context: int
    vocabulary: int
    hidden: int
    mlp_width: int  # of all the experts that one token uses
    heads: int
    head_size: int
    full: tuple[int, int]  # layers, and values per token in each
    sliding: tuple[int, int, int] = (0, 0, 0)  # the same, and the window
    state: tuple[int, int] = (0, 0)  # recurrent layers, and bytes in each
    expanded: int = 0  # what latent attention makes of a cached token, for each head
    opaque: bool = False

    @property
    def _activation_bytes(self) -> int:
        return 3 * _HALF * (3 * self.mlp_width + 6 * self.hidden)

    def _score_bytes(self, width: int) -> int:
        fused = self.head_size in _FUSED_HEAD_SIZES and width > NARROW_WIDTH
        return 0 if fused or (width == 1 and not self.expanded) else 2 * self.heads * _HALF

    def spec(self, *drafters: DrafterSpec) -> ModelSpec:
        """What the probes at load would find."""
        (layers, values), (sliding, sliding_values, window) = self.full, self.sliding
        footprint = Footprint(
            weight_bytes=int(self.weights * 1e9),
            token_bytes=layers * values * _HALF,
            largest_layer_token_bytes=values * _HALF,
            windows=((window, sliding_values * _HALF),) * sliding,
            state_bytes=self.state[0] * self.state[1],
            arrays=2 * (layers + sliding + self.state[0]),
            vocabulary_size=self.vocabulary,
            activation_bytes=_PROBE_READS_HIGH * self._activation_bytes,
            score_bytes=self._score_bytes(MAX_PASS_WIDTH) * 3 // 2,
            narrow_score_bytes=self._score_bytes(NARROW_WIDTH) * 3 // 2,
            expansion_bytes=self.heads * self.expanded * _HALF,
            absorbed_width=self.curve.absorbed,
            opaque=self.opaque,
        )
        share = 4 * self.heads * self.head_size * layers / footprint.weight_bytes
        cold_pass = 3 * self.curve.seconds(1, 1, 0)
        return ModelSpec(
            footprint, self.context, cold_pass, share, can_group=not self.expanded, drafters=drafters
        )

    def workspace(self, rows: int, width: int, context: int, sampled: int) -> int:
        """What a pass really takes."""
        layers, values, _ = self.sliding
        per_token = self._activation_bytes + self._score_bytes(width) * context
        per_token += layers * values * _HALF if width > WINDOW_SLACK else 0
        expansion = self.heads * self.expanded * _HALF * context if width > self.curve.absorbed else 0
        state = self.state[0] * self.state[1]
        return rows * (width * per_token + expansion + state) + sampled * 16 * self.vocabulary


def _gated_delta(heads: int) -> int:
    return heads * 128 * 128 * 4 + 3 * (2 * 16 + heads) * 128 * _HALF


_EXPERTS, _DENSE, _LATENT = CURVES["experts"], CURVES["dense"], replace(CURVES["latent"], absorbed=398)
MODELS = {
    "Qwen3.6-27B": Architecture(
        _DENSE, 15.1, 262_144, 248_320, 5120, 17408, 24, 256, (16, 2048), state=(48, _gated_delta(48))
    ),
    "Qwen3.6-35B-A3B": Architecture(
        _EXPERTS, 19.5, 262_144, 248_320, 2048, 4608, 16, 256, (10, 1024), state=(30, _gated_delta(32))
    ),
    "Qwen3-Coder-30B": Architecture(_EXPERTS, 17.2, 262_144, 151_936, 2048, 6144, 32, 128, (48, 1024)),
    "Gemma 4 31B": Architecture(
        _DENSE, 17.3, 262_144, 262_144, 5376, 21504, 32, 512, (10, 4096), sliding=(50, 8192, 1024)
    ),
    "gpt-oss-20b": Architecture(
        _EXPERTS, 12.1, 131_072, 201_088, 2880, 11520, 64, 64, (12, 1024), sliding=(12, 1024, 128)
    ),
    "GLM-4.7-Flash": Architecture(
        _LATENT, 16.9, 202_752, 154_880, 2048, 7680, 20, 256, (47, 576), expanded=448
    ),
}
