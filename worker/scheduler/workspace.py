"""The memory that a prefill chunk takes on this device, learnt while serving.

The footprint's estimate comes from small probes at load, and can read high. A chunk's workspace grows no
faster than its width times its context, so each measured chunk bounds all others, and the least bound wins.
"""

from ..plan.footprint import MAX_PASS_WIDTH, WINDOW_SLACK, Footprint

# The same pass's peak can more than double, depending on how far the host gets ahead of the device.
_MARGIN = 2.5
_MARGIN_OVER_ESTIMATE = 1.15


class WorkspaceModel:
    def __init__(self, footprint: Footprint) -> None:
        self._footprint = footprint
        # The width, context and bytes of the chunk of each size class that took the most.
        self._measured: dict[tuple[int, int], tuple[int, int, int]] = {}
        self._underestimate = 1.0
        self._step_bytes = footprint.pass_bytes(1, 1, 0)

    def chunk_bytes(self, rows: int, width: int, context: int) -> int:
        footprint = self._footprint
        estimate = self._underestimate * footprint.pass_bytes(rows, width, context)
        if rows == 1 and width > MAX_PASS_WIDTH:
            for known_width, known_context, nbytes in self._measured.values():
                scale = max(1, width / known_width) * max(1, context / known_context)
                # The measured chunk may have had no logits to compute, and no need to widen the windows.
                widening = width * footprint.window_token_bytes if known_width <= WINDOW_SLACK < width else 0
                estimate = min(estimate, _MARGIN * scale * nbytes + self._step_bytes + widening)
        return int(estimate)

    def observe(self, rows: int, width: int, context: int, nbytes: int) -> None:
        ratio = _MARGIN_OVER_ESTIMATE * nbytes / self._footprint.pass_bytes(rows, width, context)
        self._underestimate = max(1.0, ratio, self._underestimate**0.9)
        size = width.bit_length(), context.bit_length()
        if rows == 1 and nbytes > self._measured.get(size, (0, 0, 0))[2]:
            self._measured[size] = width, context, nbytes
