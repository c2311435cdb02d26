"""Executes a plan's operations in order. A step waits for its pass once, after all of it has been queued."""

import time
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from ....protocol.errors import RequestError
from ...model.device import reusing_buffers, weight_dtypes
from ...model.kv.attention import FullAttention
from ...model.kv.batch import BatchCache, Stack
from ...model.loading import Model
from ...model.network import padded
from ...plan import ops
from ...plan.footprint import MAX_PASS_WIDTH
from ...plan.ops import Plan, Result, Segment
from ..sampling.output import SamplerOutput
from ..sampling.rows import take_rows
from .cache_ops import CacheOps
from .drafters import propose
from .images import ImageRunner
from .store import Store

_NOTHING = mx.array([], mx.int32)


class Runner:
    def __init__(self, model: Model, store: Store, images: ImageRunner | None = None) -> None:
        self.store = store
        self._images = images
        self.caches: dict[int, BatchCache] = {}  # by batch
        self._cache_ops = CacheOps(self.caches, store, model.cache_templates, images)
        self._model, self._network, self.timings = model, model.network, model.timings
        self._drafters = {drafter.name: drafter for drafter in model.drafters}
        self._may_overflow = mx.float16 in weight_dtypes(self._network.module)
        # Of the open pass:
        self._logits = self._inputs = _NOTHING  # both flat, row by row
        self._tentative = False
        # Of this step:
        self._drafts: mx.array | None = None
        self._sampled: SamplerOutput | None = None
        self._finite: mx.array | None = None  # by row, whether its results are numbers
        self._resident: int | None = None  # the memory in use before a chunk whose workspace is measured
        self._until_collected = ExitStack()
        self._earlier_peak = 0

    @property
    def images(self) -> ImageRunner:
        assert self._images, "a text model is given no images"
        return self._images

    @property
    def peak_memory(self) -> int:
        return max(self._earlier_peak, mx.get_peak_memory())

    def reset_peak_memory(self) -> None:
        self._earlier_peak = 0
        mx.reset_peak_memory()

    def execute(self, plan: Plan) -> Result:
        result = Result()
        for on_caches, run in groupby(plan, lambda op: isinstance(op, ops.CacheOp)):
            if on_caches:
                began = time.perf_counter()
                self._cache_ops.execute(run)
                result.other_seconds += time.perf_counter() - began
            else:
                with self.timings.in_use():
                    for op in run:
                        self._compute(op, result)
        self._collect(result)
        return result

    def _compute(self, op: ops.Op, result: Result) -> None:
        match op:
            case ops.Sample():
                self._sample(op)
            case ops.OverlappedForward(batch):
                self._overlapped_forward(self.caches[batch])
            case ops.Forward(batch, segments):
                self._model.adapters.select([segment.adapter for segment in segments])
                self._forward(self.caches[batch], segments)
            case ops.Draft(batch, drafter):
                self._model.adapters.select(())  # a drafter may share layers that it was trained beside
                self._drafts = propose(self._drafters[drafter], op, self.caches[batch])
            case ops.Commit(batch, keep):
                self.caches[batch].stacks[0].commit(keep)
                self._logits, self._tentative = _NOTHING, False
            case ops.TimeAttention(free_bytes):
                self.timings.time_next(free_bytes)
            case ops.Encode(image, seconds):
                try:
                    result.encoded = self.images.encode(image, seconds)
                except RequestError as error:  # such as a tower whose files have changed
                    result.encoded, result.encode_error = False, (error.message, error.fault)

    def _forward(self, cache: BatchCache, segments: list[Segment]) -> None:
        stack = cache.stacks[0]
        self._tentative = any(segment.drafts for segment in segments)
        if self._tentative:
            inputs = self._with_drafts(segments)
            logits = self._network.forward(inputs, stack, tentative=True)
            if carried := len(segments[0].tokens) - 1:  # nothing is sampled after these again
                inputs, logits = inputs[:, carried:], logits[:, carried:]
            self._inputs = inputs.reshape(-1)
        else:
            tokens = [segment.tokens for segment in segments]
            if max(map(len, tokens)) > MAX_PASS_WIDTH:
                self._until_collected.enter_context(reusing_buffers())
                if not self.store.reads:
                    self._measure_workspace()
            if segments[0].image:
                logits = self._prefill_image(segments[0], stack)
            else:
                logits = self._network.prefill(tokens, stack)
        self._logits = logits.reshape(-1, logits.shape[2])

    def _prefill_image(self, segment: Segment, stack: Stack) -> mx.array:
        return self.images.prefill(self._network, segment, stack)

    def _with_drafts(self, segments: list[Segment]) -> mx.array:
        """The pass's inputs. A network's drafts join them on the device, so nothing waits for them."""
        known = [
            each.drafts if isinstance(each.drafts, list) else each.tokens[-1:] * each.drafts
            for each in segments
        ]
        inputs = padded([[*segment.tokens, *drafts] for segment, drafts in zip(segments, known, strict=True)])
        if self._drafts is not None:
            from_network = mx.array([[isinstance(segment.drafts, int)] for segment in segments])
            end = 1 + self._drafts.shape[1]
            inputs[:, 1:end] = mx.where(from_network, self._drafts.astype(inputs.dtype), inputs[:, 1:end])
        return inputs

    def _measure_workspace(self) -> None:
        mx.synchronize()
        self._earlier_peak, self._resident = self.peak_memory, mx.get_active_memory()
        mx.reset_peak_memory()

    def _sample(self, op: ops.Sample) -> None:
        cache = self.caches[op.batch]
        if not op.requests:
            for drafter in self._drafters.values():
                drafter.skip(cache)
        arrays = cache.stacks[0].arrays()
        if self._may_overflow:
            self._finite = self._finite_rows(cache.stacks[0], sampling=bool(op.requests))
            arrays = [*arrays, self._finite]
        if op.requests:
            self._sampled = SamplerOutput(take_rows(self._logits, op.cells), op.requests, self._inputs)
        if not self._tentative:
            self._logits = _NOTHING
        if self._sampled:
            mx.async_eval(self._sampled.arrays(), arrays)
        else:
            mx.eval(arrays)

    def _finite_rows(self, stack: Stack, sampling: bool) -> mx.array:
        """An overflow spreads to all later layers. Chunks are checked too, so no spoilt prefix is cached."""
        last = stack.layers[self._network.num_own_layers - 1]
        if sampling or len(stack.lengths) > 1 or not isinstance(last, FullAttention):
            return mx.isfinite(self._logits.reshape(len(stack.lengths), -1).max(axis=1))
        # A chunk's logits would run the layers after the last cache, which in Gemma 4 can be most of them.
        return mx.stack([mx.isfinite(part[0]).all() for part in last.arrays()]).all(keepdims=True)

    def _overlapped_forward(self, cache: BatchCache) -> None:
        assert self._sampled
        stack = cache.stacks[0]
        self._logits = self._network.forward(self._sampled.tokens[:, None], stack)[:, 0]
        stack.commit([1] * len(stack.lengths))
        mx.async_eval(self._logits, stack.arrays())

    def _collect(self, result: Result) -> None:
        if self._sampled:
            self._sampled.read_into(result)
        if self._finite is not None:
            result.overflowed = np.flatnonzero(~np.asarray(self._finite)).tolist()
        if self._drafts is not None:
            drafts: Any = self._drafts.tolist()
            result.drafts = drafts
        if self._resident is not None:
            mx.synchronize()
            result.workspace = max(0, mx.get_peak_memory() - self._resident)
        self._until_collected.close()
        self._sampled = self._drafts = self._finite = self._resident = None
        result.disk = self.store.take_reports()
